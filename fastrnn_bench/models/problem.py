"""`Problem`, which is what a creator is given."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, TypeGuard

import torch
from torch import Tensor

from fastrnn_bench.models.case import Sizes
from fastrnn_bench.models.definition import ModelDef


@dataclass(frozen=True, kw_only=True, eq=False)
class Problem(Sizes):
    """The sizes and the seeded tensors. Every model of a workload gets the same values, in a copy of its own."""

    dtype: torch.dtype
    device: torch.device
    weights: dict[str, Tensor]  # named and ordered as in torch.nn's state_dict; each requires a gradient
    inputs: tuple[Any, ...]  # torch.nn's arguments: for an LSTM, (x, (h0, c0)), and for other cells (x, h0)
    grad_output: Tensor  # the gradient to send back into the output sequence
    lengths: Tensor | None = None  # of the sequences, where they vary: B integers, on the CPU
    dropout: float = 0.0  # between layers
    zoneout: float = 0.0


@dataclass(frozen=True, kw_only=True, eq=False)
class CellProblem(Problem):
    """The problem of a cell from `register_cell`. Its states are [B, H], and `weights` are its trainable parameters."""

    constants: dict[str, Tensor]  # its buffers and frozen parameters, on the CPU and rounded to the case's dtype
    returns_output: bool  # a step returns (output, state), and not the state alone
    stochastic: bool  # it draws random numbers in training mode
    has_thresholds: bool  # it has an operator with a jump or a kink
    spiking: bool  # its output is all zeros and ones
    training: bool = True
    # The output of the model that is being checked. The reference follows it for each unit within that margin of
    # its threshold.
    spikes: Tensor | None = None
    spike_margin: float = 0.0


def is_spiking(problem: Problem) -> TypeGuard[CellProblem]:
    return isinstance(problem, CellProblem) and problem.spiking


def is_random(problem: Problem) -> bool:
    """Whether a model of this problem draws random masks."""
    if isinstance(problem, CellProblem):
        return problem.stochastic and problem.training
    return problem.dropout > 0 or problem.zoneout > 0


def without_randomness(problem: Problem) -> Problem:
    if isinstance(problem, CellProblem):
        return replace(problem, training=not problem.stochastic)
    return replace(problem, dropout=0.0, zoneout=0.0)


def weights_by_layer(problem: Problem) -> list[dict[str, Tensor]]:
    """The weights of each layer and direction, indexed as the states are, and named without their suffix."""
    layers: dict[str, dict[str, Tensor]] = {}
    for name, weight in problem.weights.items():
        kind, _, suffix = name.rpartition("_l")
        layers.setdefault(suffix, {})[kind] = weight
    return list(layers.values())


def copy_of(problem: Problem, dtype: torch.dtype, device: torch.device) -> Problem:
    """The same problem in fresh tensors, so that a model that modifies them cannot affect another."""

    def copy(value: Any) -> Any:
        if isinstance(value, Tensor):
            return value.detach().to(device, dtype, copy=True).requires_grad_(value.requires_grad)
        return tuple(copy(item) for item in value)

    return replace(
        problem,
        dtype=dtype,
        device=device,
        weights={name: copy(weight) for name, weight in problem.weights.items()},
        inputs=copy(problem.inputs),
        grad_output=copy(problem.grad_output),
    )


def sequence_model(problem: Problem, forward: Callable[..., Any], params: Iterable[Tensor]) -> ModelDef:
    """The definition of a model that is called as torch.nn's are, and returns its output sequence first."""
    return ModelDef(
        inputs=problem.inputs,
        params=params,
        forward=forward,
        backward_setup=lambda result: (result[0], problem.grad_output),
        backward=torch.autograd.backward,
    )
