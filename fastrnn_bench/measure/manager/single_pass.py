"""The manager's part of `bench verify` and `bench profile`, which run each task once and keep no run folder."""

from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial

from fastrnn_bench.measure.manager.precompile import precompile, run_in_parallel, worker_count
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
    skips = [skip_reply(task, plan.device, interpret) for task in tasks]
    runnable = [task for task, skip in zip(tasks, skips, strict=True) if not skip]
    new_worker = partial(Worker, plan.device, plan.plugins, interpret)
    with closing(run_in_parallel(job, runnable, new_worker, count)) as replies:
        for task, skip in zip(tasks, skips, strict=True):
            yield (task, skip) if skip else next(replies)
