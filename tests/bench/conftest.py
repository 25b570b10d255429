import os
import sys
from dataclasses import dataclass
from functools import partial

import pytest
import torch

from fastrnn_bench.cli.main import main
from fastrnn_bench.measure.manager.process import Worker
from fastrnn_bench.measure.messages import Reply
from fastrnn_bench.measure.worker.__main__ import reply_for_error
from fastrnn_bench.measure.worker.jobs import JobRunner
from fastrnn_bench.models import registry
from fastrnn_bench.repository import git


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Runs each test in a folder of its own, and undoes the models that it registers and the switches that it sets."""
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
def clone(monkeypatch):
    """The working directory is a clone of ../origin, with one commit. As on a CI runner, git knows no user."""
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    git("init", "--bare", "--initial-branch", "main", "origin")
    git("clone", "origin", "clone")
    monkeypatch.chdir("clone")
    git("config", "user.useConfigOnly", "true")
    git("-c", "user.name=test", "-c", "user.email=test", "commit", "--allow-empty", "--message", "Start")
    git("push", "origin", "HEAD:refs/heads/main")


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


@pytest.fixture
def in_process(monkeypatch):
    """Runs the workers' jobs in this process, on the CPU. A real worker takes several seconds to import torch."""
    runner = JobRunner(torch.device("cpu"))

    def run(worker, job, task):
        try:
            return Reply(getattr(runner, job)(task))
        except Exception as error:
            return reply_for_error(error, torch.device("cpu"))

    monkeypatch.setattr(Worker, "run", run)


@pytest.fixture
def cheap_compile(monkeypatch):
    """torch.compile still captures the graph, but skips Inductor, whose C++ build takes about a minute."""
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))
    with torch.compiler.config.patch(recompile_limit=8, accumulated_recompile_limit=256):  # building a model lifts them
        yield


@dataclass
class Finished:
    status: int
    stdout: str
    stderr: str


@pytest.fixture
def bench(capfd):
    """Runs the command in this process, which saves importing torch again. The workers are real processes."""

    def run(*args):
        with pytest.raises(SystemExit) as stop:
            main([str(arg) for arg in args])
        return Finished(stop.value.code, *capfd.readouterr())

    return run
