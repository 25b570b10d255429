"""Carries out a plan: each round in a fresh worker, and each finished row straight into the run folder."""

from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Protocol

import torch

from fastrnn_bench.measure.manager.precompile import precompile, worker_count
from fastrnn_bench.measure.manager.process import Reply, Worker
from fastrnn_bench.measure.planning.plan import Plan, shuffled
from fastrnn_bench.measure.planning.task import Build, Task
from fastrnn_bench.models import needs, registry
from fastrnn_bench.models.case import Case
from fastrnn_bench.models.precision import PRECISIONS
from fastrnn_bench.results.folder import RunFolder
from fastrnn_bench.results.stats import Outcome


class Observer(Protocol):
    def compiling(self) -> None: ...

    def starting(self, task: Task, round_number: int) -> None:
        """Called for each round of each row, also where it turns out to need no work."""

    def raised(self, task: Task, traceback: str) -> None: ...


def execute(plan: Plan, folder: RunFolder, observer: Observer) -> None:
    """Measures whatever the folder still lacks."""
    new_worker = partial(Worker, plan.device, plan.plugins)
    workers = [new_worker() for _ in range(max(task.rounds for task in plan.tasks))]
    with ExitStack() as stack:
        for worker in workers:
            stack.enter_context(worker)
        compile_s: dict[Build, float] = {}
        due = [task for task in plan.tasks if folder.wants(task.key, task.rounds) and not skip(task, plan.device)]
        if due and (count := worker_count(plan.device)) > 1:
            observer.compiling()
            rounds_due = [worker for n, worker in enumerate(workers, 1) if any(folder.wants(t.key, n) for t in due)]
            compile_s = precompile(due, new_worker, count, keepers=rounds_due[: min(count // 2, 4)])

        for round_number, worker in enumerate(workers, start=1):
            # Phases run from the least to the most work, so once a model's capture has failed, the rest would too.
            uncapturable: dict[tuple[str, Case], Reply] = {}
            idle = sum(later.on_device for later in workers[round_number:])
            with worker:
                for task in shuffled(plan.tasks, round_number):
                    observer.starting(task, round_number)
                    if not folder.wants(task.key, round_number):
                        continue
                    known = uncapturable.get((task.model, task.case)) if task.launch == "graph" else None
                    reply = known or skip(task, plan.device) or worker.measure(replace(task, idle_workers=idle))
                    setup_s = max(reply.outcome.setup_s or 0, compile_s.get(task.build, 0))
                    folder.record(task.key, replace(reply.outcome, setup_s=setup_s))
                    if reply.uncapturable:
                        uncapturable[task.model, task.case] = reply
                    if reply.traceback:
                        observer.raised(task, reply.traceback)
    folder.finish()


def skip(task: Task, device: torch.device, interpret: bool = False) -> Reply | None:
    """The reply for a task that is known not to run here. `interpret` says that Triton's interpreter is on."""
    model = registry.models()[task.model]
    need = needs.triton_interpreter if interpret and model.unavailable is needs.triton else model.unavailable
    reason = need(device) or PRECISIONS[task.case.precision].unavailable(device)
    scripted_backward = model.unavailable in needs.TORCHSCRIPT and task.backward
    if not reason and scripted_backward and device.type == "cuda" and task.case.precision == "amp-bf16":
        reason = "TorchScript's backward pass mixes fp16 into bf16 autocast on a GPU, and raises"  # seen in torch 2.11
    if not reason and task.launch == "graph":
        if device.type != "cuda":
            reason = "graph replay needs an NVIDIA GPU"
        elif model.uncapturable:
            reason = f"cannot be captured in a CUDA graph: {model.uncapturable}"
    return Reply(Outcome(status="skipped", message=reason)) if reason else None
