"""The manager's part of `bench verify` and `bench profile`, which run each task once and keep no run folder."""

from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from queue import LifoQueue

from fastrnn_bench.measure.manager.precompile import precompile, worker_count
from fastrnn_bench.measure.manager.process import Worker
from fastrnn_bench.measure.manager.skips import skip_reply
from fastrnn_bench.measure.messages import Job, Reply
from fastrnn_bench.measure.planning.options import uses_triton_interpreter
from fastrnn_bench.measure.planning.plan import Plan
from fastrnn_bench.measure.planning.task import Task

Replies = Generator[tuple[Task, Reply], None, None]


def verify_plan(plan: Plan) -> Replies:
    """A reply for each model and case. Nothing is timed, so on a GPU the models are checked in parallel."""
    tasks = {(task.model, task.case): replace(task, launch="eager") for task in plan.tasks}
    interpret = plan.device.type == "cpu" and uses_triton_interpreter()
    return _run_once("verify", list(tasks.values()), plan, max(1, worker_count(plan.device)), interpret)


def profile_plan(plan: Plan) -> Replies:
    """A reply for each row, with its trace."""
    if (count := worker_count(plan.device)) > 1:
        runnable = [task for task in plan.tasks if not skip_reply(task, plan.device)]
        precompile(runnable, partial(Worker, plan.device, plan.plugins), count)
    return _run_once("profile", plan.tasks, plan, count=1)


def _run_once(job: Job, tasks: Sequence[Task], plan: Plan, count: int, interpret: bool = False) -> Replies:
    """Runs the job for each task in up to `count` workers, and yields the replies in the order of the tasks."""
    idle: LifoQueue[Worker] = LifoQueue()  # so a worker's process starts only if all that have started are busy

    def run(task: Task) -> tuple[Task, Reply]:
        if skip := skip_reply(task, plan.device, interpret):
            return task, skip
        worker = idle.get()
        try:
            return task, worker.run(job, task)
        finally:
            idle.put(worker)

    pool = ThreadPoolExecutor(count)
    with ExitStack() as stack:
        stack.callback(pool.shutdown, cancel_futures=True)  # runs last, once no thread is waiting for a worker's reply
        for _ in range(count):
            idle.put(stack.enter_context(Worker(plan.device, plan.plugins, interpret)))
        yield from pool.map(run, tasks)
