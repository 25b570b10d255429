import sys
from dataclasses import dataclass
from functools import partial

import pytest
import torch

from fastrnn_bench.cli.main import main
from fastrnn_bench.models import registry


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """A folder of its own, and whatever a test registers or switches is undone."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setattr(registry, "_models", dict(registry.models()))
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    for name in [name for name in sys.modules if name.startswith("_fastrnn_plugin_")]:
        del sys.modules[name]
    torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32 = False, True
    torch.backends.cuda.matmul.fp32_precision = "none"


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


@pytest.fixture
def cheap_compile(monkeypatch):
    """torch.compile still captures the graph, but skips Inductor, whose C++ build takes about a minute."""
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))


@dataclass
class Finished:
    status: int
    stdout: str
    stderr: str


@pytest.fixture
def bench(capfd):
    """Runs the command in this process, which saves importing torch again. Its workers are real."""

    def run(*args):
        with pytest.raises(SystemExit) as stop:
            main([str(arg) for arg in args])
        return Finished(stop.value.code, *capfd.readouterr())

    return run
