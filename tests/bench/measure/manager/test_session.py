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
    assert describe_run("clean", resume=True) == clean  # nothing is left to measure
    Path("clean/run.json").write_text(json.dumps(clean | {"complete": False}))
    assert describe_run("clean", resume=True)["uncommitted_changes"] is True


def test_a_run_with_a_plugin_records_whether_any_package_changed(describe_run):
    Path("mine.py").write_text("")
    before, same = (describe_run(out, plugin="mine.py")["machine"]["packages"] for out in ("first", "second"))
    Path("helper-2.0.dist-info").mkdir()  # the plugin's folder is on the import path
    Path("helper-2.0.dist-info/METADATA").write_text("Name: helper\nVersion: 2.0\n")
    assert before == same != describe_run("third", plugin="mine.py")["machine"]["packages"]
    assert "packages" not in describe_run("built-in")["machine"]


def test_a_run_from_before_that_record_still_resumes(describe_run):
    description = describe_run("run")
    del description["uncommitted_changes"]
    Path("run/run.json").write_text(json.dumps(description | {"complete": False}))
    assert describe_run("run", resume=True) == description


def test_a_copy_without_a_repository_takes_its_commit_from_the_environment(describe_run, monkeypatch):
    monkeypatch.setenv("FASTRNN_COMMIT", "main")
    with pytest.raises(ValueError, match="FASTRNN_COMMIT must be a commit's full hash"):
        describe_run("refused")
    monkeypatch.setenv("FASTRNN_COMMIT", "a" * 40)
    assert describe_run("copy")["commit"] == "a" * 40 == fb.load_results("copy")["commit"][0]
    for command in "init -q", "-c user.name=test -c user.email=test commit --allow-empty -qm First":
        subprocess.run(["git", *command.split()], check=True)
    assert describe_run("repository")["commit"] != "a" * 40
