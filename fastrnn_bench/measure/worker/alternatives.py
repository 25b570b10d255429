"""Ranks the alternatives of a model that stands for the fastest of several, such as cuDNN's algorithms."""

from contextlib import suppress
from dataclasses import replace

from fastrnn_bench.measure.checks.reference import Reference
from fastrnn_bench.measure.planning.task import Task
from fastrnn_bench.measure.worker.built import BuiltModel
from fastrnn_bench.measure.worker.launch import LAUNCHERS
from fastrnn_bench.measure.worker.memory import no_garbage_collection
from fastrnn_bench.models.definition import Unsupported
from fastrnn_bench.models.problem import Problem, first_steps
from fastrnn_bench.models.registry import Model

# At a large batch, a persistent algorithm can take 100 times as long as the standard one. So each alternative first
# runs a few steps, and only those near the fastest run the whole sequence.
HEAT_STEPS = 16
HEAT_MARGIN = 4
TRIAL_ITERATIONS = 3


def prepare(model: Model, reference: Reference, task: Task) -> None:
    """Builds each alternative, which compiles whatever it needs. Nothing is timed, because the GPU may be shared."""
    for backend in model.alternatives:
        with suppress(Unsupported):
            _build(model, backend, reference.problem(), task)


def finalists(model: Model, reference: Reference, task: Task) -> list[BuiltModel]:
    """The alternatives that take the case, and are near the fastest over its first steps."""
    heat = replace(task, launch="eager", phase="train" if task.autograd else "inference")
    times, refusals = {}, []
    for backend in model.alternatives:
        try:
            times[backend] = trial_ms(_build(model, backend, first_steps(reference.problem(), HEAT_STEPS), task), heat)
        except Unsupported as refusal:
            refusals.append(refusal)
    found = []
    for backend, time_ms in times.items():
        if time_ms <= HEAT_MARGIN * min(times.values()):
            try:
                built = _build(model, backend, reference.problem(), task)
                built.harness.iterate(task.autograd)
                found.append(built)
            except Unsupported as refusal:
                refusals.append(refusal)
    if not found:
        raise refusals[0]
    return found


def _build(model: Model, backend: str, problem: Problem, task: Task) -> BuiltModel:
    return BuiltModel(
        replace(model, create=model.alternatives[backend], backend=backend), problem, task.case, task.autograd
    )


def trial_ms(model: BuiltModel, task: Task) -> float:
    with no_garbage_collection():
        iteration = LAUNCHERS[task.launch](model.harness, task)
        time_ms = min(iteration() for _ in range(TRIAL_ITERATIONS))
    model.harness.clear_gradients()
    return time_ms
