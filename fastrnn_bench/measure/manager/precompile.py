"""Work that is not timed, done side by side: above all, compiling a run's models before any timing.

Triton and Inductor keep what they compile on disk, where the rounds find it. TorchScript takes its 5 to 10 seconds a
model again in every process, so the rounds' own workers build their models now too, all at once, and keep them.
"""

import os
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack
from queue import SimpleQueue

import torch

from fastrnn_bench.measure.manager.process import Job, Reply, Worker
from fastrnn_bench.measure.planning.task import Build, Task

MOST_WORKERS = 12
GPU_BYTES_EACH = 4 * 2**30


def worker_count(device: torch.device) -> int:
    """How many workers the machine has room for. On a CPU there is little to compile, and no core to spare."""
    if device.type != "cuda":
        return 0
    room = torch.cuda.get_device_properties(device).total_memory // GPU_BYTES_EACH
    return min(MOST_WORKERS, room, len(os.sched_getaffinity(0)) * 3 // 4)


def precompile(
    tasks: Sequence[Task], new_worker: Callable[[], Worker], count: int, keepers: Sequence[Worker] = ()
) -> dict[Build, float]:
    """Builds and calls each model, and returns the seconds that took.

    Short-lived workers share the models among them. Meanwhile each of the `keepers` goes through all.

    A model that fails here is left out without a word: its rows meet the same failure, and report it. That may also
    be a lack of memory that only came from sharing the GPU.
    """
    # Of a build's tasks, one with a backward pass compiles the most. Those go first, too.
    jobs = {task.build: task for task in sorted(tasks, key=lambda task: task.backward)}
    ordered = sorted(jobs.values(), key=lambda task: not task.backward)

    def keep_all(worker: Worker) -> None:
        for task in ordered:
            if worker.do("keep", task).outcome.status == "oom":
                worker.stop()  # or it would sit on that memory while others are measured
                return

    pool = ThreadPoolExecutor(max(1, len(keepers)))
    keeping = [pool.submit(keep_all, worker) for worker in keepers]
    try:
        replies = list(side_by_side("prepare", ordered, new_worker, count - len(keepers)))
        for future in keeping:
            future.result()
    except ChildProcessError:  # a GPU that is nearly full, or in exclusive mode, takes one process at a time
        wait(keeping)
        for worker in keepers:
            worker.stop()
        return {}
    finally:
        pool.shutdown(wait=False)  # after an interruption, a thread ends when the caller closes its worker
    return {task.build: reply.outcome.setup_s for task, reply in replies if reply.outcome.setup_s is not None}


def side_by_side(
    job: Job, tasks: Sequence[Task], new_worker: Callable[[], Worker], count: int
) -> Generator[tuple[Task, Reply], None, None]:
    """Each task with its reply, in the tasks' order, from up to `count` workers."""
    idle: SimpleQueue[Worker] = SimpleQueue()

    def do(task: Task) -> tuple[Task, Reply]:
        worker = idle.get()
        try:
            return task, worker.do(job, task)
        finally:
            idle.put(worker)

    pool = ThreadPoolExecutor(count)
    with ExitStack() as stack:
        stack.callback(pool.shutdown, cancel_futures=True)  # last, when no thread has a worker left to wait for
        for _ in range(min(count, len(tasks))):
            idle.put(stack.enter_context(new_worker()))
        yield from pool.map(do, tasks)
