"""The parent's side of `verify` and `profile`: each task is done once, and no run folder is kept."""

from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial

from fastrnn_bench.measure.manager.precompile import precompile, side_by_side, worker_count
from fastrnn_bench.measure.manager.process import Job, Reply, Worker
from fastrnn_bench.measure.manager.runner import skip
from fastrnn_bench.measure.planning.options import interpreting
from fastrnn_bench.measure.planning.plan import Plan
from fastrnn_bench.measure.planning.task import Task

Replies = Generator[tuple[Task, Reply], None, None]


def verify_plan(plan: Plan) -> Replies:
    """A reply for each model and case. Nothing is timed, so on a GPU they are checked side by side."""
    tasks = {(task.model, task.case): replace(task, launch="eager") for task in plan.tasks}
    interpret = plan.device.type == "cpu" and interpreting()
    return _single_pass("verify", list(tasks.values()), plan, max(1, worker_count(plan.device)), interpret)


def profile_plan(plan: Plan) -> Replies:
    """A reply for each row, with its trace."""
    if (count := worker_count(plan.device)) > 1:
        due = [task for task in plan.tasks if not skip(task, plan.device)]
        precompile(due, partial(Worker, plan.device, plan.plugins), count)
    return _single_pass("profile", plan.tasks, plan, count=1)


def _single_pass(job: Job, tasks: Sequence[Task], plan: Plan, count: int, interpret: bool = False) -> Replies:
    skipped = [skip(task, plan.device, interpret) for task in tasks]
    due = [task for task, reply in zip(tasks, skipped, strict=True) if not reply]
    with closing(side_by_side(job, due, partial(Worker, plan.device, plan.plugins, interpret), count)) as replies:
        for task, reply in zip(tasks, skipped, strict=True):
            yield (task, reply) if reply else next(replies)
