"""Another team installs the wheel, and follows docs/regressions.md with a model of its own."""

import os
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from fastrnn_bench.repository import git
from tests.bench.helpers import ROOT, build_wheel, names_in

PAGE = (ROOT / "docs/regressions.md").read_text(encoding="utf-8")

# Its time is nearly all sleep, which a busy machine does not stretch.
MODEL = """
import time

import torch


class Tagger(torch.nn.Linear):
    def __init__(self):
        super().__init__(64, 2)

    def forward(self, x):
        time.sleep({seconds})
        return super().forward(x[0])
"""
QUICKLY = 'device = "cpu"\nexclude = ["tagger_triton"]\nrounds = 1\nwarmup = 0\nnloops = 3\n'


def block(heading, language):
    """The first block of code in that language after that heading."""
    return re.search(rf"# {heading}\n.*?```{language}\n(.*?)```", PAGE, re.DOTALL)[1]


def workflow_step(word):
    """The command of the workflow's step that has that word. YAML joins its lines."""
    commands = re.findall(r"\brun: (.*(?:\n {10}.*)*)", block("In your repository", "yaml"))
    (command,) = (" ".join(command.split()) for command in commands if word in command)
    return command


def shell(commands, status=0, **variables):
    """Runs them as a workflow's step is run, where only the wheel provides the package. Returns their output."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | variables
    environment["PATH"] = os.pathsep.join([str(Path(".venv/bin").resolve()), os.environ["PATH"]])
    environment["GITHUB_STEP_SUMMARY"] = str(Path("../summary.md").resolve())
    finished = subprocess.run(["bash", "-ec", commands], env=environment, capture_output=True, text=True, check=False)
    assert finished.returncode == status, finished.stdout + finished.stderr
    return finished.stdout


def posted(step, status=0, more=""):
    shell(f"{workflow_step(step)} {more}", status, ACCEPT="")
    return Path("../summary.md").read_text(encoding="utf-8")


def commit(subject, files):
    for name, text in files.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)
    git("add", *files)
    git("-c", "user.name=test", "-c", "user.email=test", "commit", "--message", subject)
    return git("rev-parse", "HEAD")


def install_wheel():
    """The dependencies are borrowed from this environment, since torch is a download of several GB."""
    wheel = build_wheel(Path.cwd().parent)
    subprocess.run([sys.executable, "-m", "venv", ".venv"], check=True)
    commit("Require the benchmark", {"requirements.txt": str(wheel)})
    shell(".venv/bin/pip install -r requirements.txt", PIP_NO_DEPS="1", PIP_NO_INDEX="1")
    site = next(Path(".venv/lib").glob("*/site-packages")).resolve()
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    assert shell("python -c 'import fastrnn_bench; print(fastrnn_bench.__file__)'").startswith(str(site))


@pytest.mark.slow
def test_a_commit_that_slows_the_model_fails_is_found_and_is_accepted(clone):
    install_wheel()
    files = {
        "tagger.py": MODEL.format(seconds=0.1),
        "benchmarks/plugin.py": block("In your repository", "python"),
        "bench.toml": block("In your repository", "toml") + QUICKLY,
    }
    commit("Benchmark the tagger", files)
    assert "PASS: there is no history yet" in posted("bench nightly")
    assert "PASS: nothing got worse" in posted("bench nightly")

    slow = commit("Tag with more care", {"tagger.py": MODEL.format(seconds=0.25)})
    assert "| tagger_torch |" in posted("bench compare", more="--rounds 1")  # each round starts two processes
    commit("Add notes", {"notes.txt": "Nothing that runs."})
    verdict = posted("bench nightly", status=1)
    assert "| slower | tagger_torch |" in verdict
    assert len(list(Path("nightly/history").glob("*/comparisons.csv"))) == 1  # it measured the last good commit
    bisect = re.search(r"^ +(bench bisect .*)", verdict, re.MULTILINE)[1]
    assert shell(bisect).splitlines()[-1] == f"{slow} Tag with more care"

    shell(block("Accepting a change", "sh").replace("NIGHT", names_in("nightly/history")[-1]))
    shell("rm -r nightly")  # as the next checkout does, so that only the branch has the history
    assert "PASS: nothing got worse" in posted("bench nightly")
    assert "4 runs on" in Path("nightly/report.html").read_text(encoding="utf-8")
