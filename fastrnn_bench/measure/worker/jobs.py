"""A worker's jobs: measuring, compiling, verifying and profiling, one task after another."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch

from fastrnn_bench.measure.checks.reference import Reference, finite, verdict
from fastrnn_bench.measure.checks.verify import verify
from fastrnn_bench.measure.nvml import interference_notes
from fastrnn_bench.measure.planning.task import Build, Task
from fastrnn_bench.measure.worker.budget import SAMPLING, WARMUP, repeat
from fastrnn_bench.measure.worker.built import Built, Settled
from fastrnn_bench.measure.worker.fuser import missing_switch_notes, set_jit_options
from fastrnn_bench.measure.worker.launch import LAUNCHERS
from fastrnn_bench.measure.worker.optimiser import follows_its_weights
from fastrnn_bench.measure.worker.tracing import trace
from fastrnn_bench.models import registry
from fastrnn_bench.models.case import Case
from fastrnn_bench.models.definition import Unsupported
from fastrnn_bench.models.functions.function import Function
from fastrnn_bench.models.precision import PRECISIONS
from fastrnn_bench.models.problem import is_random
from fastrnn_bench.results.schema import NO_BACKWARD, Finding
from fastrnn_bench.results.stats import Outcome

KEPT_SHARE = 1 / 32  # of a GPU's memory: the most that a worker's kept models may hold


@dataclass(frozen=True)
class _Current:
    key: Build
    reference: Reference
    timed: Built
    checked: Built  # the same, but for a random model: then it is a twin whose rates are 0


class JobRunner:
    """Keeps the latest model and the latest case's references, for the rows that follow."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._current: _Current | None = None
        self._kept: dict[Build, _Current] = {}
        self._keeps_more = True
        self._references: dict[tuple[Function, Case], Reference] = {}
        if device.type == "cuda":
            torch.cuda.set_device(device)
            torch.cuda.set_stream(torch.cuda.Stream())  # see launch.Graph

    def measure(self, task: Task) -> Outcome:
        current, settled = self._settled(task)
        built, backend = current.timed, current.timed.backend
        with _no_garbage_collection():
            iteration = LAUNCHERS[task.launch](built.subject, task)
            if task.warmup is not None or not (settled.slow and task.launch == "eager"):
                repeat(iteration, WARMUP, task.warmup)
            times_ms = repeat(iteration, SAMPLING, task.nloops).results
        notes = interference_notes(self._device, task.idle_workers) + PRECISIONS[task.case.precision].override_notes()
        if backend == "torchscript":
            notes += missing_switch_notes(task.case.jit)

        outcome = verdict(_findings(current, task, iteration.result), backend)
        built.subject.clear_gradients()
        if outcome.status != "ok":
            return outcome
        message = "; ".join(filter(None, [outcome.message, *notes]))
        return replace(
            outcome, message=message, times_ms=times_ms, peak_mem_mb=settled.peak_mem_mb, setup_s=built.setup_s
        )

    def prepare(self, task: Task) -> Outcome:
        """Compiles whatever the task needs, for the sake of the compilers' caches."""
        current = self._build(task)
        backward = task.backward and current.timed.subject.has_backward
        for built in current.timed, current.checked:
            built.settle(backward)
        return Outcome(status="ok", setup_s=current.timed.setup_s)

    def keep(self, task: Task) -> Outcome:
        """Prepares the model and holds it for its rows, while that takes little of the GPU's memory."""
        if self._keeps_more:
            try:
                self.prepare(task)
                self._keep_current(self._build(task))
            finally:
                if not self._keeps_more:
                    self._references = {}
                self.drop_model()
                torch.cuda.empty_cache()
        return Outcome(status="ok")

    def verify(self, task: Task) -> Outcome:
        self.drop_model()
        return verify(self._activate(task), task.case, self._device)

    def profile(self, task: Task) -> Outcome:
        built = self._settled(task)[0].timed
        with _no_garbage_collection():
            return Outcome(status="ok", backend=built.backend, trace=trace(built.subject, task))

    def drop_model(self) -> None:
        self._current = None
        gc.collect()
        gc.freeze()  # so that the next collection need not walk through all of torch again

    def _keep_current(self, current: _Current) -> None:
        resets = current.timed.backend == "inductor"  # building the next such model resets its compiler
        current.timed.subject.clear_gradients()
        if self._device.type == "cuda":
            self._keeps_more = torch.cuda.memory_allocated() <= KEPT_SHARE * torch.cuda.mem_get_info()[1]
        if self._keeps_more and not resets:
            self._kept[current.key] = current

    def _activate(self, task: Task) -> registry.Model:
        PRECISIONS[task.case.precision].activate()
        set_jit_options(task.case.jit)
        return registry.models()[task.model]

    def _settled(self, task: Task) -> tuple[_Current, Settled]:
        current = self._build(task)
        if task.backward and not current.timed.subject.has_backward:
            raise Unsupported(NO_BACKWARD)
        current.checked.settle(task.backward)
        return current, current.timed.settle(task.backward)

    def _build(self, task: Task) -> _Current:
        model = self._activate(task)
        if self._current and self._current.key != task.build:
            self.drop_model()
        self._current = self._current or self._kept.pop(task.build, None)
        if not self._current:
            reference = self._reference(model.function, task.case)
            problem = reference.problem()
            timed = checked = Built(model, problem, task.case, task.autograd)
            if is_random(problem) and model.function.reference:
                checked = Built(model, reference.checked_problem(), task.case, task.autograd)
            self._current = _Current(task.build, reference, timed, checked)
        return self._current

    def _reference(self, function: Function, case: Case) -> Reference:
        self._references = {key: kept for key, kept in self._references.items() if key[1] == case}
        if (function, case) not in self._references:
            self._references[function, case] = Reference(function, case, self._device)
        return self._references[function, case]


def _findings(current: _Current, task: Task, result: Any) -> list[Finding]:
    """What is checked is the last timed iteration itself. A random one must be finite, and its twin right."""
    timed, checked = current.timed.subject, current.checked.subject
    findings = []
    if checked is not timed:
        findings += finite(result, timed.gradients() if task.backward else None)
        result = checked.iterate(task.backward)
    findings += current.reference.check(result, checked.gradients() if task.backward else None)
    if task.phase == "step":
        findings.append(follows_its_weights(checked))
    return findings


@contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """A collection would land in some sample at random, or free memory in the middle of a capture."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
