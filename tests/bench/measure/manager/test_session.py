"""What run.json records when a run is opened."""

import json
import subprocess
from pathlib import Path

import pytest

import fastrnn_bench as fb
from fastrnn_bench.measure.manager.process import Worker
from fastrnn_bench.measure.messages import Reply
from tests.bench.helpers import timed


@pytest.fixture
def describe_run(monkeypatch, tmp_path):
    monkeypatch.setattr(Worker, "measure", lambda worker, task: Reply(timed(1.0)))
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path.parent))

    def run(out, **options):
        fb.run(models="py", phase="train", device="cpu", out=out, **options)
        return json.loads(Path(out, "run.json").read_text())

    return run


def test_a_run_records_uncommitted_changes_to_tracked_files(describe_run):
    assert describe_run("no-repository")["uncommitted_changes"] is None
    Path("model.py").write_text("a = 1")
    for command in "init -q", "add model.py", "-c user.name=test -c user.email=test@example.com commit -qm First":
        subprocess.run(["git", *command.split()], check=True)
    clean = describe_run("clean")  # the first run's folder is there, but untracked
    assert clean["uncommitted_changes"] is False and len(clean["commit"]) == 40
    Path("model.py").write_text("a = 22")
    assert describe_run("changed")["uncommitted_changes"] is True


def test_a_run_from_before_that_record_still_resumes(describe_run):
    description = describe_run("run")
    del description["uncommitted_changes"]
    Path("run/run.json").write_text(json.dumps(description | {"complete": False}))
    assert describe_run("run", resume=True) == description
