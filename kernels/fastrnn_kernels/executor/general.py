"""Adds a general recurrence to a pass. Its engine makes its own tensors, so each pass is a single call."""

import functools
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from ..compiler import liveness
from ..compiler.program import GeneralRecurrence, Name
from .frame import Frame


def warm_up(stage: GeneralRecurrence) -> None:
    """For a loss on the outputs, or on the last states if no output has a gradient."""
    used = tuple(n for n, output in enumerate(stage.step.outputs) if output.differentiable)
    stage.engine.warm_up(used, _live(stage, [stage.outputs[n] for n in used] or stage.last_states))


def forward(frame: Frame, stage: GeneralRecurrence, save: bool) -> None:
    names = [*stage.outputs, *stage.saved * save, *stage.last_states]
    call = functools.partial(_forward, stage, save)
    results = frame.builder.call_and_unpack(len(names), call, frame.builder.T, *frame.values_of(stage.operands))
    frame.values.update(zip(names, results, strict=True))


def backward(frame: Frame, stage: GeneralRecurrence, used: Collection[Name], wanted: Collection[Name]) -> None:
    positions = [position for position, name in enumerate(stage.operands) if name in wanted]
    call = functools.partial(_backward, stage, _live(stage, used), positions, frame.precision(torch.float32))
    arriving = [frame.gradients.get(name) for name in (*stage.outputs, *stage.last_states)]
    tensors = frame.values_of([*stage.operands, *stage.saved]) + arriving
    gradients = frame.builder.call_and_unpack(len(positions), call, frame.builder.T, *tensors)
    for position, gradient in zip(positions, gradients, strict=True):
        frame.add_gradient(stage.operands[position], gradient)


def _live(stage: GeneralRecurrence, used: Collection[Name]) -> list[frozenset[int]]:
    return [frozenset(states) for states, _ in liveness.walk(stage, used)[0]]


def _forward(stage: GeneralRecurrence, save: bool, T: int, *operands: Tensor) -> list[Tensor]:
    with torch.no_grad():
        written, last_states = stage.engine.forward(T, dict(zip(stage.step.arguments, operands, strict=True)), save)
    return [*written, *last_states]


def _backward(
    stage: GeneralRecurrence, live: list[frozenset[int]], positions: list[int], precision: str, T: int, *tensors: Any
) -> list[Tensor]:
    arguments, names = stage.step.arguments, [*stage.step.arguments, *stage.engine.saves]
    with torch.no_grad(), torch.autocast(stage.step.device.type, enabled=False):
        found = stage.engine.backward(
            T, dict(zip(names, tensors, strict=False)), tensors[len(names) :], live, precision
        )
    return [found[arguments[position]] for position in positions]
