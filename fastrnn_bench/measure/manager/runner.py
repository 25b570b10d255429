"""Carries out a plan. Each round runs in fresh workers, and each finished row goes straight into the run folder."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial

from fastrnn_bench.measure.manager.precompile import precompile, worker_count
from fastrnn_bench.measure.manager.process import Worker
from fastrnn_bench.measure.manager.skips import skip_reply
from fastrnn_bench.measure.messages import Reply
from fastrnn_bench.measure.planning.plan import Plan, shuffled
from fastrnn_bench.measure.planning.task import BuildKey, Task
from fastrnn_bench.measure.progress import Observer
from fastrnn_bench.models.case import Case
from fastrnn_bench.results.folder import RunFolder
from fastrnn_bench.results.stats import Outcome
from fastrnn_bench.text import writing

TRACEBACKS = "tracebacks.txt"  # in the run folder, with an entry for each row that raised


@dataclass(frozen=True)
class _Shard:
    """The cases of one round that one worker measures."""

    round_number: int
    cases: frozenset[Case]
    worker: Worker


def execute(plan: Plan, folder: RunFolder, progress: type[Observer] = Observer) -> None:
    """Measures every round of every row that the folder still lacks."""
    with progress(sum(task.rounds for task in plan.tasks)) as observer, ExitStack() as stack:
        shards = [
            _Shard(round_number, cases, stack.enter_context(Worker(plan.device, plan.plugins)))
            for round_number, cases in _divide(plan)
        ]
        compiled = _precompile_pending(plan, folder, shards, observer)

        for index, shard in enumerate(shards):
            round_number, worker = shard.round_number, shard.worker
            # A model's phases run from the least work to the most, so once one capture fails, the later ones would too.
            uncapturable: dict[tuple[str, Case], Reply] = {}
            waiting = [later.worker for later in shards[index + 1 :]]
            with worker:
                for task in shuffled(plan.tasks, round_number):
                    if task.case not in shard.cases:
                        continue
                    observer.row_started(task, round_number)
                    if not folder.wants(task.key, round_number):
                        continue
                    first_build = compiled.get(task.build_key, Outcome(status="ok"))
                    reply = (
                        (uncapturable.get((task.model, task.case)) if task.launch == "graph" else None)
                        or skip_reply(task, plan.device)
                        or _measure(worker, task, first_build, waiting)
                    )
                    setup_s = max(reply.outcome.setup_s or 0, first_build.setup_s or 0)
                    folder.record(task.key, replace(reply.outcome, setup_s=setup_s))
                    if reply.uncapturable:
                        uncapturable[task.model, task.case] = reply
                    if reply.traceback:
                        _keep_traceback(folder, task, reply.traceback)
                        observer.model_raised(task, reply.traceback)
    folder.finish()


def _measure(worker: Worker, task: Task, first_build: Outcome, waiting: Sequence[Worker]) -> Reply:
    """Whatever failed in the parallel build is tried again, because sharing the GPU may have been the cause.

    Only a backward pass that timed out there is not, since it would hold the run up once more for each of its rows.
    """
    if first_build.status == "timeout" and task.backward:
        return Reply(first_build)
    idle = [other for other in waiting if other.is_running]
    reply = worker.measure(replace(task, idle_workers=len(idle)))
    if reply.outcome.status == "oom" and idle:  # what they have preloaded may be the cause
        for other in idle:
            other.stop()
        return worker.measure(task)
    return reply


def _keep_traceback(folder: RunFolder, task: Task, traceback: str) -> None:
    path, row = folder.path / TRACEBACKS, " ".join(f"{name}={value}" for name, value in task.columns.items())
    with writing(path), path.open("a", encoding="utf-8", errors="backslashreplace") as file:
        file.write(f"{row}\n{traceback}\n")


def _divide(plan: Plan) -> list[tuple[int, frozenset[Case]]]:
    """The round and the cases of each worker. With few rounds, several workers share each, and preload in parallel."""
    rounds = max(task.rounds for task in plan.tasks)
    cases = list(dict.fromkeys(task.case for task in plan.tasks))
    count = max(1, min(worker_count(plan.device) // rounds, len(cases)))
    return [(number, frozenset(cases[first::count])) for number in range(1, rounds + 1) for first in range(count)]


def _precompile_pending(
    plan: Plan, folder: RunFolder, shards: Sequence[_Shard], observer: Observer
) -> dict[BuildKey, Outcome]:
    """Compiles the models of the unfinished rows in parallel, if the machine has room."""
    pending = [task for task in plan.tasks if folder.wants(task.key, task.rounds) and not skip_reply(task, plan.device)]
    if not pending or (count := worker_count(plan.device)) <= 1:
        return {}
    with_work = [
        shard
        for shard in shards
        if any(task.case in shard.cases and folder.wants(task.key, shard.round_number) for task in pending)
    ]
    preloading = {shard.worker: shard.cases for shard in with_work[:count]}
    return precompile(pending, partial(Worker, plan.device, plan.plugins), count, preloading, observer.precompiling)
