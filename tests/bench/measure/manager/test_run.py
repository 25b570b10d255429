"""Whole runs, with real worker processes. Each worker costs an import of torch, so there are few."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pandas as pd
import pytest
import torch

import fastrnn_bench as fb
from fastrnn_bench.measure.manager.process import Worker
from fastrnn_bench.measure.manager.skips import skip_reply
from fastrnn_bench.measure.messages import Reply
from fastrnn_bench.measure.worker.jobs import JobRunner
from fastrnn_bench.results.folder import locked
from fastrnn_bench.results.stats import Outcome
from tests.bench.helpers import CPU, FAULTY, TINY, UNINSTALLED, needs_torchscript, task, timed

QUICK = (*TINY, "--device", "cpu", "--nloops", "3", "--warmup", "0", "--out", "run")


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_running(pid):
    status = Path(f"/proc/{pid}/status")
    try:
        return "zombie" not in status.read_text()
    except (FileNotFoundError, ProcessLookupError):
        return False


@needs_torchscript
def test_the_lstm_group_without_a_gpu(bench, no_gpu):
    finished = bench("--group", "lstm", "--rounds", "2", "--nloops", "3", "--warmup", "1")
    assert finished.status == 0
    assert "preset 'small'" in finished.stderr
    assert "Warning" not in finished.stderr
    assert "triton (skipped): needs an NVIDIA GPU" in finished.stdout

    (folder,) = Path("results").iterdir()
    results = fb.load_results("results")
    assert {"cudnn", "py", "jit", "jit_premul_bias", "triton"} <= set(results["model"])
    assert set(results["run_id"]) == {folder.name}
    needs_gpu = results["model"].isin(["triton", "cudnn_best"])
    skipped, ok = results[needs_gpu], results[~needs_gpu]
    assert set(skipped["status"]) == {"skipped"} and skipped["median_ms"].isna().all()
    assert set(ok["status"]) == {"ok"} and set(ok["rounds"]) == {2} and set(ok["samples"]) == {6}
    assert set(ok.loc[ok["speedup"].isna(), "model"]) == {"jit_simple"}

    samples = pd.read_csv(folder / "samples.csv")
    medians = samples.groupby(["model", "phase", "round"])["time_ms"].median().groupby(["model", "phase"]).median()
    assert ok.set_index(["model", "phase"])["median_ms"].to_dict() == pytest.approx(medians.to_dict(), rel=1e-4)
    assert json.loads((folder / "run.json").read_text())["complete"]
    assert (folder / "lstm-train.png").exists()


@pytest.mark.slow
def test_a_faulty_model_costs_its_own_rows_and_no_others(bench):
    expected = {
        "raises": ("failed", "ValueError: =planted, [red]with"),
        "crashes": ("failed", "signal 9"),
        "forks": ("failed", "signal 9"),
        "garbles": ("failed", r"\x1b[2J \x00 \udce9"),
        "greedy": ("oom", "allocate"),
        "nan": ("wrong", "NaN"),
        "hangs": ("timeout", "within 2 s"),
        "sound": ("ok", ""),
        "py": ("ok", ""),
    }
    cases = "".join(
        f"[[case]]\nname = '{m}'\nmodels = '{m}'\ntimeout = {2 if m == 'hangs' else 120}\n" for m in expected
    )
    Path("faults.toml").write_text(cases)
    finished = bench(*QUICK, "--plugin", FAULTY, "--config", "faults.toml", "--phase", "train", "--rounds", "1")
    assert finished.status == 1
    results = fb.load_results("run").set_index("model")
    for model, (status, message) in expected.items():
        assert results.loc[model, "status"] == status
        assert message in results.loc[model, "message"]
        assert pd.notna(results.loc[model, "median_ms"]) == (status == "ok")
    assert "Traceback" in finished.stderr and "\x1b" not in finished.stdout + finished.stderr
    assert "chatter" in finished.stderr and "chatter" not in finished.stdout
    assert '"/' not in Path("run/run.json").read_text() and " /" not in Path("run/run.json").read_text()


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.slow
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL], ids=["ctrl-c", "kill"])
def test_a_stopped_run_keeps_its_rows_leaves_no_worker_and_resumes(bench, stop):
    args = [*QUICK, "--plugin", FAULTY, "--models", "hangs_once", "--phase", "inference,train", "--rounds", "1"]
    with subprocess.Popen(
        [sys.executable, "-m", "fastrnn_bench", *args],
        env=UNINSTALLED,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job inherits it ignored
    ) as run:
        wait_until(lambda: Path("hanging.pid").exists() or run.poll() is not None)
        os.kill(run.pid, stop)
        stderr = run.communicate(timeout=120)[1]
    wait_until(lambda: not is_running(Path("hanging.pid").read_text()))
    if stop == signal.SIGINT:
        assert run.returncode == 130
        assert "--resume --out run" in stderr and "Traceback" not in stderr

    with pytest.warns(UserWarning, match="incomplete"):
        before = fb.load_results("run")
    assert list(before["phase"]) == ["inference"]
    # Options may be left out, or repeated.
    assert bench(*(["--out", "run"] if stop == signal.SIGINT else args), "--resume").status == 0
    after = fb.load_results("run")
    assert list(after["status"]) == ["ok", "ok"]
    pd.testing.assert_frame_equal(after[:1], before)


@pytest.fixture
def measured(monkeypatch):
    """Stands in for the workers, and lists (worker, task) for each row that reaches one."""
    calls = []

    def measure(worker, task):
        calls.append((worker, task))
        return Reply(timed(1.0) if task.model != "aten" else Outcome(status="failed", message="planted"))

    monkeypatch.setattr(Worker, "measure", measure)
    return calls


def test_each_round_has_a_fresh_worker_and_a_failed_row_is_not_retried(bench, measured):
    assert bench(*QUICK, "--models", "py,aten", "--phase", "train").status == 1
    assert len({worker for worker, _ in measured}) == 3
    assert sorted(task.model for _, task in measured) == ["aten", "py", "py", "py"]


def test_a_run_that_measures_nothing_exits_1(bench, measured):
    finished = bench(*QUICK, "--models", "py", "--precision", "tf32,fp32", "--launch", "graph")
    assert (finished.status, measured) == (1, [])
    assert "nothing could be measured" in finished.stderr
    assert "TF32 needs" in finished.stdout and "graph replay needs" in finished.stdout


def test_a_run_is_never_overwritten_or_resumed_as_another(bench, measured):
    args = (*QUICK, "--models", "py", "--phase", "train")
    assert bench(*args).status == 0
    files = {path: path.read_bytes() for path in Path("run").iterdir()}

    def refusal(*more):
        finished = bench(*args, *more)
        assert finished.status == 2
        return finished.stderr

    assert "already holds a run" in refusal()
    assert "its batch is [3], not [9]" in refusal("--resume", "--batch", "9")
    with locked(Path("run")):
        assert "another run is writing" in refusal("--resume")
    assert files == {path: path.read_bytes() for path in Path("run").iterdir()}

    description = json.loads(Path("run/run.json").read_text())
    description["machine"]["device_name"] = "Another card"
    Path("run/run.json").write_text(json.dumps(description))
    assert "its device_name is Another card" in refusal("--resume")


@pytest.mark.slow
def test_precompiling_counts_as_setup_and_leaves_failures_to_the_rows(bench, monkeypatch, tmp_path):
    plugin = tmp_path / "slow.py"
    plugin.write_text(
        "import pathlib, time\n"
        "import fastrnn_bench as fb\n"
        "from fastrnn_bench.models import registry\n"
        "@fb.register('compiles_once', group='lstm')\n"
        "def create(problem):\n"
        "    cache = pathlib.Path('cache')\n"
        "    open('builds', 'a').write('.')\n"
        "    cache.exists() or (time.sleep(1), cache.touch())\n"
        "    return registry.models()['py'].create(problem)\n"
    )
    monkeypatch.setattr("fastrnn_bench.measure.manager.runner.worker_count", lambda device: 2)
    models = "--plugin", plugin, "--plugin", FAULTY, "--models", "compiles_once,raises"
    finished = bench(*TINY, "--device", "cpu", *models, "--phase", "train", "--rounds", 1, "--out", "run")
    rows = fb.load_results("run").set_index("model")
    assert finished.status == 1 and "Compiling" in finished.stderr
    assert rows["status"].to_dict() == {"compiles_once": "ok", "raises": "failed"}
    assert rows.loc["compiles_once", "setup_s"] >= 1
    assert (tmp_path / "builds").read_text() in (".", "..")  # by the round's own worker, and perhaps by one before it


@pytest.fixture
def parallel_run(monkeypatch, bench):
    """Runs `py` and `cudnn` with workers whose replies come from a function. It returns what each worker was asked."""

    def run(answer, workers, *flags):
        jobs = []

        def reply(worker, job, task):
            jobs.append((job, worker, task.model, task.case.batch))
            return Reply(answer(worker, job, task) or timed(1.0))

        monkeypatch.setattr(Worker, "run", reply)
        monkeypatch.setattr(Worker, "start", lambda worker: setattr(worker, "is_running", True))
        monkeypatch.setattr(Worker, "stop", lambda worker: setattr(worker, "is_running", False))
        monkeypatch.setattr("fastrnn_bench.measure.manager.runner.worker_count", lambda device: workers)
        monkeypatch.setattr("fastrnn_bench.report.plots.save_plots", lambda *args: [])
        return jobs, bench(*QUICK, "--models", "py,cudnn", "--phase", "train", "--rounds", 1, *flags)

    return run


def test_workers_that_share_a_round_each_measure_the_cases_that_they_preloaded(parallel_run):
    jobs, finished = parallel_run(lambda *job: None, 4, "--batch", "1,2,3,4,5,6")
    preloaded, measured = ([tuple(rest) for job, *rest in jobs if job == kind] for kind in ("preload", "measure"))
    assert len(measured) == len(preloaded) == 12 and set(measured) == set(preloaded)
    assert len({worker for worker, *_ in measured}) == 4 and finished.status == 0
    assert len({(worker, batch) for worker, _, batch in measured}) == 6  # the models of a case share a process


def test_a_slow_compilation_is_named_and_other_workers_take_over_what_is_behind_it(parallel_run, monkeypatch):
    built, others_built = set(), threading.Event()

    def answer(worker, job, task):
        if (task.model, task.case.batch) != ("py", 1):
            built.add((task.model, task.case.batch))
            len(built) == 7 and others_built.set()
        elif job != "measure":
            assert others_built.wait(30)
            time.sleep(0.6)

    monkeypatch.setattr("fastrnn_bench.cli.progress.LINE_EVERY_S", 0)
    _, finished = parallel_run(answer, 2, "--batch", "1,2,3,4")
    assert finished.status == 0 and "Compiling, with 1 left: py (" in finished.stderr


def test_a_compilation_that_times_out_is_not_repeated(parallel_run):
    jobs, _ = parallel_run(lambda worker, job, task: Outcome(status="timeout") if task.model == "py" else None, 3)
    assert fb.load_results("run").set_index("model")["status"].to_dict() == {"py": "timeout", "cudnn": "ok"}
    assert [model for _, _, model, _ in jobs].count("py") == 1


def test_memory_that_waiting_workers_hold_never_makes_a_row_oom(parallel_run):
    def answer(worker, job, task):
        return Outcome(status="oom") if job == "measure" and task.idle_workers else None

    jobs, _ = parallel_run(answer, 2, "--batch", "1,2")
    assert set(fb.load_results("run")["status"]) == {"ok"}
    assert [job for job, *_ in jobs].count("measure") == 5


def test_preloading_leaves_the_rows_no_reference_to_compute(monkeypatch):
    runner, tasks = JobRunner(CPU), [task("py", batch=batch) for batch in (2, 3)]
    for each in tasks:
        runner.preload(each)
    monkeypatch.setattr("fastrnn_bench.measure.checks.reference.GroundTruth", None)
    assert all(runner.measure(each).rel_error < 1e-5 for each in tasks)


@pytest.mark.slow
def test_a_run_goes_on_where_only_one_worker_can_start(bench, monkeypatch):
    start, started = Worker.start, []

    def exclusive(worker):
        started.append(worker)
        if any(other._process for other in started if other is not worker) or len(started) == 1:
            raise ChildProcessError("the device is busy")
        start(worker)

    monkeypatch.setattr("fastrnn_bench.measure.manager.runner.worker_count", lambda device: 2)
    monkeypatch.setattr(Worker, "start", exclusive)
    finished = bench(*TINY, "--device", "cpu", "--models", "py", "--phase", "train", "--rounds", 1, "--out", "run")
    assert finished.status == 0 and len(started) >= 2


def test_a_backward_that_cannot_be_captured_leaves_the_forward_rows_their_times(bench, monkeypatch):
    def measure(worker, task):
        return Reply(Outcome(status="skipped"), uncapturable=True) if task.backward else Reply(timed(1.0))

    monkeypatch.setattr("fastrnn_bench.measure.manager.runner.skip_reply", lambda *args: None)
    monkeypatch.setattr(Worker, "measure", measure)
    bench(*TINY, "--device", "cpu", "--models", "py", "--launch", "graph", "--out", "run")
    assert list(fb.load_results("run")["status"]) == ["ok", "ok", "skipped", "skipped"]


def test_only_torchscripts_backward_is_skipped_under_bf16_autocast_on_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    rows = [("jit", "train", "cuda"), ("jit", "forward", "cuda"), ("py", "train", "cuda"), ("jit", "train", "cpu")]
    replies = [
        skip_reply(task(model, phase, precision="amp-bf16"), torch.device(device)) for model, phase, device in rows
    ]
    assert "TorchScript" in replies[0].outcome.message and replies[1:] == [None] * 3


def test_a_long_message_keeps_its_cause_and_the_folder_keeps_the_traceback(in_process):
    @fb.register("raising", group="lstm")
    def raising(problem):
        raise RuntimeError("backend='inductor' raised:\nCppCompileError: no such header\n\nSet TORCH_LOGS for more")

    rows = fb.run(models="raising", device="cpu", phase="train", rounds=1, seq_len=2, hidden_size=4, out="run")
    assert rows["message"].tolist() == ["RuntimeError: backend='inductor' raised: CppCompileError: no such header"]
    kept = Path("run/tracebacks.txt").read_text()
    assert kept.startswith("model=raising ") and "in raising" in kept and "Set TORCH_LOGS" in kept
