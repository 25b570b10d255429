"""What a plugin can import."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from fastrnn_bench.models.plugins import import_file
from tests.bench.helpers import TINY, UNINSTALLED

PLUGIN = """
import this_cwd, this_root, this_sibling, this_src, this_twice

found = [module.PLACE for module in (this_root, this_src, this_cwd, this_sibling, this_twice)]
"""
EXPECTED = ["team", "team/src", "team/work", "team/plugins", "team"]


@pytest.fixture(autouse=True)
def team(isolated, monkeypatch):
    """A repository, with the working directory in a subfolder, and a stale installed copy of one of its modules."""
    modules = {
        "team": ["this_root", "this_twice"],
        "team/src": ["this_src"],
        "team/work": ["this_cwd", "this_twice"],
        "team/plugins": ["this_sibling"],
        "site-packages": ["this_root", "this_src"],
    }
    for folder, names in modules.items():
        Path(folder).mkdir()
        for name in names:
            Path(folder, f"{name}.py").write_text(f"PLACE = {folder!r}")
    Path("team/.git").touch()  # a file, as in the checkout of another commit
    Path("team/plugins/mine.py").write_text(PLUGIN)
    place = next(index for index, entry in enumerate(sys.path) if entry.endswith("-packages"))
    sys.path.insert(place, str(Path("site-packages").resolve()))
    monkeypatch.chdir("team/work")
    yield
    for name in [name for name in sys.modules if name.startswith("this_")]:
        del sys.modules[name]


def test_a_plugin_imports_its_repository_and_not_an_installed_copy():
    assert import_file("../plugins/mine.py", "plugin").found == EXPECTED


def test_a_clone_of_the_benchmark_does_not_replace_the_installed_one():
    Path("../fastrnn_bench").mkdir()
    assert import_file("../plugins/mine.py", "plugin").found[0] == "site-packages"


def test_a_worker_imports_the_same_and_keeps_the_standard_library(bench):
    Path("../random.py").write_text("raise ImportError('this is not the standard library')")
    Path("../plugins/mine.py").write_text(f"{PLUGIN}assert found == {EXPECTED}")
    options = "--models", "cudnn", "--device", "cpu", "--phase", "inference", "--rounds", "1", "--nloops", "1"
    assert bench(*TINY, "--plugin", "../plugins/mine.py", *options).status == 0


def test_python_m_imports_what_bench_does():
    Path("../plugins/mine.py").write_text(f"{PLUGIN}import json; json.dump(found, open('found', 'w')); raise Exception")
    command = [sys.executable, "-m", "fastrnn_bench", "list", "--plugin", "../plugins/mine.py"]
    subprocess.run(command, env=UNINSTALLED, check=False)
    assert json.loads(Path("found").read_text()) == EXPECTED
