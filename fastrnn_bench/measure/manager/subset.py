"""Measures only some rows of a plan: those that the gate wants to confirm, or those of one Slurm job."""

from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from dataclasses import replace

from fastrnn_bench.errors import InputError
from fastrnn_bench.measure.manager.runner import Observer, execute
from fastrnn_bench.measure.planning.plan import Plan
from fastrnn_bench.results.folder import RUN, RunFolder
from fastrnn_bench.results.schema import Key

Progress = Callable[[int], AbstractContextManager[Observer]]  # its argument is the number of rounds of all rows


def execute_subset(plan: Plan, keys: Collection[Key], folder: RunFolder, progress: Progress) -> None:
    tasks = [task for task in plan.tasks if task.key in keys]
    if len(tasks) < len(keys):
        raise InputError(f"the run has rows that the options in its {RUN} do not plan")
    with progress(sum(task.rounds for task in tasks)) as observer:
        execute(replace(plan, tasks=tasks), folder, observer)
