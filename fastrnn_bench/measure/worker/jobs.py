"""A worker's jobs: measuring, precompiling, preloading, verifying and profiling, one task after another."""

import gc
from dataclasses import dataclass, replace
from typing import Any

import torch

from fastrnn_bench.measure.checks.model_reference import make_reference
from fastrnn_bench.measure.checks.reference import Reference, to_outcome
from fastrnn_bench.measure.checks.verify import verify
from fastrnn_bench.measure.messages import NO_ROOM
from fastrnn_bench.measure.nvml import interference_notes
from fastrnn_bench.measure.planning.task import BuildKey, Task
from fastrnn_bench.measure.worker import alternatives
from fastrnn_bench.measure.worker.budget import SAMPLING, WARMUP, Repeated, repeat
from fastrnn_bench.measure.worker.built import BuiltModel
from fastrnn_bench.measure.worker.fuser import missing_switch_notes, set_jit_options
from fastrnn_bench.measure.worker.launch import LAUNCHERS
from fastrnn_bench.measure.worker.memory import no_garbage_collection
from fastrnn_bench.measure.worker.optimiser import check_weights_are_live
from fastrnn_bench.measure.worker.tracing import trace
from fastrnn_bench.models import registry
from fastrnn_bench.models.case import Case
from fastrnn_bench.models.definition import Unsupported
from fastrnn_bench.models.precision import PRECISIONS
from fastrnn_bench.models.problem import is_random
from fastrnn_bench.models.workloads.workload import Workload
from fastrnn_bench.results.schema import NO_BACKWARD, Finding
from fastrnn_bench.results.stats import Outcome

MAX_PRELOADED_SHARE = 1 / 32  # the share of a GPU's memory that a worker's preloaded models may hold


@dataclass(frozen=True)
class _Build:
    reference: Reference
    timed: BuiltModel
    checked: BuiltModel  # the same object as `timed`, or for a model with dropout or zoneout a copy with rates of 0


class JobRunner:
    """Caches the current model and the current case's references, because the next rows usually need them too."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._current: dict[BuildKey, list[_Build]] = {}  # one model, with a build for each alternative that may win
        self._preloaded: dict[BuildKey, list[_Build]] = {}
        self._refusals: dict[tuple[BuildKey, bool], str] = {}  # a compiler may take many seconds to refuse a case
        self._has_room_to_preload = True
        self._references: dict[tuple[Workload, Case], Reference] = {}
        if device.type == "cuda":
            torch.cuda.set_device(device)
            torch.cuda.set_stream(torch.cuda.Stream())  # GraphLauncher explains why this is not the default stream

    def measure(self, task: Task) -> Outcome:
        """Times one round of a row, and checks its last iteration. Of alternatives, the fastest right one counts."""
        outcomes = []
        for build in self._fastest_first(task):
            outcomes.append(self._measure(build, task))
            if outcomes[-1].status == "ok":
                notes = [f"{wrong.backend} is faster, but fails the check" for wrong in outcomes[:-1]]
                return replace(outcomes[-1], message="; ".join(filter(None, [outcomes[-1].message, *notes])))
        return outcomes[0]

    def _measure(self, build: _Build, task: Task) -> Outcome:
        peaks, is_slow = self._finish_compiling(build, task)
        model, backend = build.timed, build.timed.backend
        with no_garbage_collection():
            iteration = LAUNCHERS[task.launch](model.harness, task)
            if task.warmup is not None or not (is_slow and task.launch == "eager"):
                repeat(iteration, WARMUP, task.warmup)
            times_ms = repeat(iteration, SAMPLING, task.nloops).results
        notes = interference_notes(self._device, task.idle_workers)
        if backend == "torchscript":
            notes += missing_switch_notes(task.case.jit)

        outcome = to_outcome(_check_last_iteration(build, task, iteration.result), backend)
        model.harness.clear_gradients()
        if outcome.status != "ok":
            return outcome
        message = "; ".join(filter(None, [outcome.message, *notes]))
        return replace(outcome, message=message, times_ms=times_ms, peak_mem_mb=peaks[-1], setup_s=model.setup_s)

    def precompile(self, task: Task, keep: bool = False) -> Outcome:
        """Compiles whatever the task needs, in order to fill the compilers' disk caches."""
        try:
            return Outcome(status="ok", setup_s=self._compile(task, keep))
        finally:
            self._drop_unused_references()
            self.drop_model()
            torch.cuda.empty_cache()

    def preload(self, task: Task) -> Outcome:
        """Also keeps the model and its reference for their rows, while all that are kept take little GPU memory."""
        outcome = self.precompile(task, keep=True)
        return outcome if self._has_room_to_preload else replace(outcome, message=NO_ROOM)

    def verify(self, task: Task) -> Outcome:
        self.drop_model()
        return verify(self._apply_settings(task), task.case, self._device)

    def profile(self, task: Task) -> Outcome:
        build = self._fastest_first(task)[0]
        self._finish_compiling(build, task)
        model = build.timed
        with no_garbage_collection():
            return Outcome(status="ok", backend=model.backend, trace=trace(model.harness, task))

    def drop_model(self) -> None:
        self._current = {}
        gc.collect()
        gc.freeze()  # so that the next collection does not scan all of torch's objects again

    def _compile(self, task: Task, keep: bool) -> float | None:
        """Returns the setup time."""
        model = self._apply_settings(task)
        if model.alternatives:
            alternatives.prepare(model, self._reference(model.workload, task.case), task)
            return None
        (build,) = self._builds(task)
        if task.backward and not build.timed.harness.has_backward:
            task = replace(task, phase="forward")
        self._finish_compiling(build, task)
        if keep and self._has_room_to_preload:
            self._keep_if_possible(build, task.build_key)
        return build.timed.setup_s

    def _keep_if_possible(self, build: _Build, key: BuildKey) -> None:
        build.timed.harness.clear_gradients()
        if self._device.type == "cuda":
            limit = MAX_PRELOADED_SHARE * torch.cuda.mem_get_info()[1]
            self._has_room_to_preload = torch.cuda.memory_allocated() <= limit
        if self._has_room_to_preload:
            self._preloaded[key] = [build]
            _ = build.timed.backend  # observing it takes two forward passes, which need not wait for the round
            build.reference.precompute()

    def _drop_unused_references(self, current: Case | None = None) -> None:
        used = {current, *(case for _, case, _ in self._preloaded)}
        self._references = {key: reference for key, reference in self._references.items() if key[1] in used}

    def _apply_settings(self, task: Task) -> registry.Model:
        """Sets the process-wide switches for the task's case, and returns the task's model."""
        PRECISIONS[task.case.precision].activate()
        set_jit_options(task.case.jit)
        return registry.models()[task.model]

    def _finish_compiling(self, build: _Build, task: Task) -> Repeated[float | None]:
        if task.backward and not build.timed.harness.has_backward:
            raise Unsupported(NO_BACKWARD)
        if refusal := self._refusals.get((task.build_key, task.backward)):
            raise Unsupported(refusal)
        try:
            build.checked.finish_compiling(task.backward)
            return build.timed.finish_compiling(task.backward)
        except Unsupported as error:
            self._refusals[task.build_key, task.backward] = str(error)
            raise

    def _fastest_first(self, task: Task) -> list[_Build]:
        """By their times in the task's own phase and launch mode."""
        builds = self._builds(task)
        return sorted(builds, key=lambda build: alternatives.trial_ms(build.timed, task)) if builds[1:] else builds

    def _builds(self, task: Task) -> list[_Build]:
        model, key = self._apply_settings(task), task.build_key
        if key not in self._current:
            if self._current:
                self.drop_model()
            self._current[key] = self._preloaded.pop(key, []) or self._new_builds(model, task)
        return self._current[key]

    def _new_builds(self, model: registry.Model, task: Task) -> list[_Build]:
        reference = self._reference(model.workload, task.case)
        if model.alternatives:
            return [_Build(reference, built, built) for built in alternatives.finalists(model, reference, task)]
        problem = reference.problem()
        timed = checked = BuiltModel(model, problem, task.case, task.autograd)
        if is_random(problem) and model.workload.reference:
            checked = BuiltModel(model, reference.checked_problem(), task.case, task.autograd)
        return [_Build(reference, timed, checked)]

    def _reference(self, workload: Workload, case: Case) -> Reference:
        self._drop_unused_references(case)
        if (workload, case) not in self._references:
            self._references[workload, case] = make_reference(workload, case, self._device)
        return self._references[workload, case]


def _check_last_iteration(build: _Build, task: Task, result: Any) -> list[Finding]:
    """Checks the last timed iteration itself.

    With dropout or zoneout that iteration only has to be finite, and the copy with rates of 0 is compared with fp64.
    """
    timed, checked = build.timed.harness, build.checked.harness
    findings = []
    if checked is not timed:
        findings += build.reference.check_finite(result, timed.gradients() if task.backward else None)
        result = checked.iterate(task.backward)
    findings += build.reference.check(result, checked.gradients() if task.backward else None, task.autograd)
    if task.phase == "step":
        findings.append(check_weights_are_live(checked))
    return findings
