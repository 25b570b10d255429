"""Records one iteration with torch's profiler."""

from pathlib import Path
from tempfile import TemporaryDirectory

from torch import profiler

from fastrnn_bench.measure.planning.task import Task
from fastrnn_bench.measure.worker.harness import ModelHarness
from fastrnn_bench.measure.worker.launch import LAUNCHERS
from fastrnn_bench.results.trace import MARK


def trace(harness: ModelHarness, task: Task) -> str:
    """The iteration in Chrome's trace format, with each of its parts marked."""
    iteration = LAUNCHERS[task.launch](harness, task, lambda part: profiler.record_function(MARK.format(part)))
    activities = [profiler.ProfilerActivity.CPU]
    if harness.device.type == "cuda":
        activities.append(profiler.ProfilerActivity.CUDA)
    # The first iteration includes the profiler's own start-up, so only the second is kept.
    schedule = profiler.schedule(wait=0, warmup=1, active=1, repeat=1)
    with TemporaryDirectory() as folder:
        path = Path(folder, "trace.json")
        with profiler.profile(
            activities=activities, schedule=schedule, on_trace_ready=lambda done: done.export_chrome_trace(str(path))
        ) as recording:
            for _ in range(2):
                iteration()
                recording.step()
        return path.read_text(encoding="utf-8", errors="replace")
