"""`bench run --slurm`, with submitit's local executor in place of a cluster."""

import json
from pathlib import Path

import pytest

import fastrnn_bench as fb
from fastrnn_bench.measure.manager.process import Worker
from fastrnn_bench.measure.messages import Reply
from fastrnn_bench.measure.slurm import session
from tests.bench.helpers import TINY, UNINSTALLED, timed

SWEEP = (*TINY, "--batch", "2,3", "--models", "cudnn,py", "--phase", "forward", "--out", "run")

LOSES_ONE_JOB = """
import os, pathlib, signal
import fastrnn_bench as fb
from fastrnn_bench.models import registry

@fb.register("fatal", group="lstm")
def fatal(problem):
    if problem.batch == 3 and not pathlib.Path("struck").exists():
        pathlib.Path("struck").touch()
        os.kill(os.getppid(), signal.SIGKILL)  # kills the job that started this worker
        signal.pause()
    return registry.models()["py"].create(problem)
"""


@pytest.fixture
def queue(monkeypatch):
    """Runs each job as it is submitted, in this process. A test overrides what it needs to."""

    class Queue:
        has_gpus = False
        submitted, cancelled = [], []

        def __init__(self, partition):
            self.partition = partition

        def submit(self, name, logs, gpu, work):
            self.submitted.append((self.partition, name, gpu))
            return self.start(logs, work) or str(len(self.submitted))

        def start(self, logs, work):
            work()

        def unfinished(self, jobs):
            return set()

        def cancel(self, jobs):
            self.cancelled.extend(jobs)

    monkeypatch.setattr(session, "Queue", Queue)
    monkeypatch.setattr(Worker, "measure", lambda worker, task: Reply(timed(1.0, 2.0)))
    return Queue


@pytest.mark.slow
def test_cases_are_merged_into_one_run_and_a_lost_job_fails_until_it_is_resumed(bench, queue, monkeypatch):
    submitit, jobs = pytest.importorskip("submitit"), {}

    def start(self, logs, work):
        executor = submitit.LocalExecutor(logs)
        executor.update_parameters(timeout_min=10)
        job = executor.submit(work)
        jobs[job.job_id] = job
        return job.job_id

    queue.start, queue.unfinished = start, lambda self, ids: {id for id in ids if not jobs[id].done()}
    monkeypatch.setenv("PYTHONPATH", UNINSTALLED["PYTHONPATH"])
    Path("plugin.py").write_text(LOSES_ONE_JOB)
    assert bench(*SWEEP, "--plugin", "plugin.py", "--models", "cudnn,fatal", "--rounds", 1, "--slurm", "a").status == 1
    before = fb.load_results(".").set_index(["batch", "model"])
    assert list(before.loc[2, "status"]) == ["ok", "ok"] and before.loc[2, "speedup"].notna().all()
    assert before.loc[(3, "fatal"), "status"] == "failed"
    assert Path("run", before.loc[(3, "fatal"), "message"].split()[-1]).exists()
    assert before["device_name"].nunique() == 1

    assert bench("--resume", "--out", "run").status == 0
    after, samples = fb.load_results("run").set_index(["batch", "model"]), fb.load_samples("run")
    assert len(jobs) == 3 and list(after["status"]) == ["ok"] * 4
    assert after.loc[2].equals(before.loc[2])
    assert samples.groupby(["batch", "model"]).size().to_dict() == after["samples"].to_dict()
    assert {*after["run_id"], *samples["run_id"]} == {json.loads(Path("run/run.json").read_text())["run_id"]}


def test_an_interrupted_run_cancels_its_jobs_keeps_their_rows_and_resumes_with_the_same_options(bench, queue):
    def interrupt(self, jobs):
        raise KeyboardInterrupt

    usual = queue.start, queue.unfinished
    queue.start, queue.unfinished = lambda self, logs, work: work() if len(self.submitted) == 1 else None, interrupt
    stopped = bench(*SWEEP, "--slurm", "a")
    assert (stopped.status, queue.cancelled) == (130, ["1", "2"]) and "--resume --out run" in stopped.stderr
    with pytest.warns(UserWarning, match="incomplete"):
        assert list(fb.load_results("run")["batch"]) == [2, 2]

    queue.start, queue.unfinished = usual
    assert "already holds a run" in bench(*SWEEP, "--slurm", "a").stderr
    assert "its seed is 0, not 1" in bench(*SWEEP, "--resume", "--seed", 1).stderr
    assert bench(*SWEEP, "--resume", "--slurm", "b", "--timeout", 9).status == 0
    assert queue.submitted[2:] == [("b", queue.submitted[1][1], False)]
    assert list(fb.load_results("run")["rounds"]) == [3] * 4


def test_a_login_node_without_a_gpu_plans_for_the_partitions(bench, queue, no_gpu):
    queue.has_gpus, queue.start = True, lambda self, logs, work: None
    assert bench(*SWEEP, "--slurm", "a").status == 1
    results = fb.load_results("run")
    assert [gpu for *_, gpu in queue.submitted] == [True, True]
    assert {*results["launch"], *results["precision"], *results["status"]} == {"eager", "graph", "tf32", "failed"}
    assert json.loads(Path("run/run.json").read_text())["options"]["device"] == "cuda"
