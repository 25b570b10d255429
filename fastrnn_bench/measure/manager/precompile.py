"""Compiles a run's models in parallel workers, before any timing starts.

Triton and Inductor cache what they compile on disk, where the rounds find it. TorchScript has no such cache, and takes
5 to 10 seconds for a model in every process. So the rounds' own workers build their models now too, and keep them.
"""

import os
from collections.abc import Callable, Collection, Generator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack
from queue import SimpleQueue

import torch

from fastrnn_bench.measure.manager.process import Worker
from fastrnn_bench.measure.messages import Job, Reply
from fastrnn_bench.measure.planning.task import BuildKey, Task
from fastrnn_bench.models.case import Case

MAX_WORKERS = 12
GPU_BYTES_PER_WORKER = 4 * 2**30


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
) -> dict[BuildKey, float]:
    """Builds and calls each model in `count` workers, and returns the seconds that each model took.

    Short-lived workers divide the models among them. Meanwhile each of the `preloading` workers builds all the models
    of its own cases.

    A failure is not reported here, because it may only be a lack of memory that comes from sharing the GPU. A real
    failure happens again when the model's rows are measured, and they report it.
    """
    # Of the tasks that share a build, one with a backward pass compiles the most. The longest jobs go first.
    by_build = {task.build_key: task for task in sorted(tasks, key=lambda task: task.backward)}
    ordered = sorted(by_build.values(), key=lambda task: not task.backward)
    preloading = preloading or {}

    def preload_all(worker: Worker) -> None:
        # It starts from the other end, so that it does not compile a model while a short-lived worker does.
        for task in reversed(ordered):
            if task.case in preloading[worker] and worker.run("preload", task).outcome.status == "oom":
                worker.stop()  # otherwise it would hold that memory while other workers measure
                return

    pool = ThreadPoolExecutor(max(1, len(preloading)))
    preloads = [pool.submit(preload_all, worker) for worker in preloading]
    try:
        replies = list(run_in_parallel("precompile", ordered, new_worker, count - len(preloading)))
        for future in preloads:
            future.result()
    except ChildProcessError:  # a GPU that is nearly full, or in exclusive mode, takes only one process at a time
        wait(preloads)
        for worker in preloading:
            worker.stop()
        return {}
    finally:
        pool.shutdown(wait=False)  # after an interruption, each thread ends when the caller closes its worker
    return {task.build_key: reply.outcome.setup_s for task, reply in replies if reply.outcome.setup_s is not None}


def run_in_parallel(
    job: Job, tasks: Sequence[Task], new_worker: Callable[[], Worker], count: int
) -> Generator[tuple[Task, Reply], None, None]:
    """Runs the job for each task in up to `count` workers, and yields the replies in the order of the tasks."""
    idle: SimpleQueue[Worker] = SimpleQueue()

    def run(task: Task) -> tuple[Task, Reply]:
        worker = idle.get()
        try:
            return task, worker.run(job, task)
        finally:
            idle.put(worker)

    pool = ThreadPoolExecutor(count)
    with ExitStack() as stack:
        stack.callback(pool.shutdown, cancel_futures=True)  # runs last, once no thread is waiting for a worker's reply
        for _ in range(min(count, len(tasks))):
            idle.put(stack.enter_context(new_worker()))
        yield from pool.map(run, tasks)
