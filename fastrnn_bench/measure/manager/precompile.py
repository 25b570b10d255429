"""Does in parallel workers all that a run needs before its timing: compiling, and computing the fp64 references.

Triton and Inductor cache what they compile on disk, so one worker compiles each model for all. TorchScript has no such
cache, and even with a full one Dynamo takes seconds for a model in every process. So the workers that will measure
*preload* their models: they build them and their references now, and keep them.

No timing overlaps this, because compilers run kernels on the GPU, to tune them.
"""

import os
import threading
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed, wait
from contextlib import ExitStack

import torch

from fastrnn_bench.measure.manager.process import Worker
from fastrnn_bench.measure.messages import NO_ROOM, Job
from fastrnn_bench.measure.planning.task import BuildKey, Task
from fastrnn_bench.models.case import Case
from fastrnn_bench.results.stats import Outcome

MAX_WORKERS = 12
GPU_BYTES_PER_WORKER = 4 * 2**30
REPORT_EVERY_S = 0.5

# Its arguments are how many builds no worker has begun, and the seconds for which each of the current ones has run.
Report = Callable[[int, Sequence[tuple[Task, float]]], None]


def worker_count(device: torch.device) -> int:
    """How many parallel workers the machine has room for. A CPU run has little to compile, and no core to spare."""
    if device.type != "cuda":
        return 0
    memory_limit = torch.cuda.get_device_properties(device).total_memory // GPU_BYTES_PER_WORKER
    return min(MAX_WORKERS, memory_limit, len(os.sched_getaffinity(0)) * 3 // 4)


def precompile(
    tasks: Sequence[Task],
    new_worker: Callable[[], Worker],
    count: int,
    preloading: Mapping[Worker, Collection[Case]] | None = None,
    report: Report = lambda queued, running: None,
) -> dict[BuildKey, Outcome]:
    """Compiles each model once, and returns the outcomes. Of the `count` workers, those in `preloading` stay alive."""
    builds, preloading = _Builds(tasks), preloading or {}
    pool = ThreadPoolExecutor(count)
    with ExitStack() as stack:
        stack.callback(pool.shutdown, wait=False)  # after an interruption, each thread ends when its worker is closed
        helpers = [stack.enter_context(new_worker()) for _ in range(count - len(preloading))]
        threads = [pool.submit(builds.preload, worker, cases) for worker, cases in preloading.items()]
        threads += [pool.submit(builds.compile_and_stop, worker) for worker in helpers]
        report(*builds.progress())
        while wait(threads, REPORT_EVERY_S).not_done:
            report(*builds.progress())
        try:
            for thread in threads:
                thread.result()
        except ChildProcessError:  # a GPU that is nearly full, or in exclusive mode, takes only one process at a time
            for worker in preloading:
                worker.stop()
    return {key: outcome for key, future in builds.outcomes.items() if (outcome := future.result())}


class _Builds:
    """A run's builds. Each worker's thread claims the next that no other has begun, so a slow one delays no other."""

    def __init__(self, tasks: Sequence[Task]) -> None:
        # Of the tasks that share a build, one with a backward pass compiles the most.
        by_build = {task.build_key: task for task in sorted(tasks, key=lambda task: task.backward)}
        self._tasks = [by_build[key] for key in dict.fromkeys(task.build_key for task in tasks)]
        self.outcomes: dict[BuildKey, Future[Outcome | None]] = {}  # of the builds that are claimed
        self._running: dict[Worker, tuple[Task, float]] = {}  # with the time at which each began
        self._lock = threading.Lock()

    def progress(self) -> tuple[int, list[tuple[Task, float]]]:
        running = [(task, time.monotonic() - start) for task, start in self._running.copy().values()]
        return len(self._tasks) - len(self.outcomes), running

    def compile_and_stop(self, worker: Worker) -> None:
        self._compile_unclaimed(worker)
        worker.stop()

    def preload(self, worker: Worker, cases: Collection[Case]) -> None:
        """Compiles the worker's own models, then helps with the others, and last loads what others compiled for it."""
        worker.start()
        own = [task for task in self._tasks if task.case in cases]
        elsewhere = [task for task in own if not self._run_if_unclaimed(worker, "preload", task)]
        self._compile_unclaimed(worker)
        awaited = {self.outcomes[task.build_key]: task for task in elsewhere}
        for future in as_completed(awaited):
            if (outcome := future.result()) and outcome.status == "timeout":
                continue
            if self._run(worker, "preload", awaited[future]).message == NO_ROOM:
                return

    def _compile_unclaimed(self, worker: Worker) -> None:
        for task in reversed(self._tasks):  # the preloading workers start from the other end
            self._run_if_unclaimed(worker, "precompile", task)

    def _run_if_unclaimed(self, worker: Worker, job: Job, task: Task) -> bool:
        with self._lock:
            if task.build_key in self.outcomes:
                return False
            future = self.outcomes[task.build_key] = Future()
        outcome = None
        try:
            outcome = self._run(worker, job, task)
        finally:
            future.set_result(outcome)
        return True

    def _run(self, worker: Worker, job: Job, task: Task) -> Outcome:
        self._running[worker] = task, time.monotonic()
        try:
            outcome = worker.run(job, task).outcome
        finally:
            del self._running[worker]
        if outcome.status == "oom":
            worker.stop()  # otherwise it would hold that memory while other workers run
        return outcome
