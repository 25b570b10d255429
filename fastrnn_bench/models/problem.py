"""`Problem`, which is what a creator is given."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, fields, replace
from typing import Any, TypeGuard, TypeVar

import torch
from torch import Tensor, nn

from fastrnn_bench.models.case import Sizes
from fastrnn_bench.models.definition import ModelDef
from fastrnn_bench.models.tensors import cast, map_tensors

CPU = torch.device("cpu")


@dataclass(frozen=True, kw_only=True, eq=False)
class Problem(Sizes):
    """The sizes and the seeded tensors. Every model of a workload gets the same values, in a copy of its own."""

    dtype: torch.dtype = torch.float32
    device: torch.device = CPU
    weights: dict[str, Tensor]  # named and ordered as in torch.nn's state_dict; each requires a gradient
    inputs: tuple[Any, ...]  # torch.nn's arguments: for an LSTM, (x, (h0, c0)), and for other cells (x, h0)
    grad_output: Any  # the gradient to send back into the output sequence, and nested like it
    lengths: Tensor | None = None  # of the sequences, where they vary: B integers, on the CPU
    dropout: float = 0.0  # between layers
    zoneout: float = 0.0
    relaid: list[tuple[Tensor, Tensor]] = field(default_factory=list, init=False)  # what `own_layout` took and gave

    def own_layout(self, tensor: Tensor) -> Tensor:
        """A new leaf with the values and strides of `tensor`, which was computed from `weights` or `inputs`.

        A model that uses the leaf does not pay for that computation. The check sends the leaf's gradient back through
        it, and so compares the gradients in the problem's own layout.
        """
        leaf = tensor.detach().clone().requires_grad_(tensor.requires_grad)
        if tensor.requires_grad:
            self.relaid.append((tensor, leaf))
        return leaf


AnyProblem = TypeVar("AnyProblem", bound=Problem)


@dataclass(frozen=True, kw_only=True, eq=False)
class ScanProblem(Problem):
    """The problem of a registered step. `inputs` are its xs and its state, and `weights` its trainable parameters."""

    new_cell: Callable[[], nn.Module]
    constants: dict[str, Tensor]  # its buffers and frozen parameters, on the CPU and rounded to the case's dtype
    returns_output: bool  # a step returns (output, state), and not the state alone
    stochastic: bool  # it draws random numbers in training mode
    has_thresholds: bool  # it has an operator with a jump or a kink
    has_jumps: bool
    spiking: bool  # its output is all zeros and ones, and the reference follows the model's
    decided: Tensor | None = None  # [T, B]: the steps before a row's first close call at a jump. Only they are compared
    training: bool = True
    # The output of the model that is being checked. The reference follows it for each unit within that margin of
    # its threshold.
    spikes: Tensor | None = None
    spike_margin: float = 0.0


@dataclass(frozen=True, kw_only=True, eq=False)
class ModelProblem(Problem):
    """The problem of a whole model. `inputs` are its positional and keyword arguments, and it holds its own weights."""

    model: nn.Module  # as the user made it. It is copied, and never run
    repeats: bool = True  # every call gives the same results
    restarts: bool = False  # each call is to start from the same seed, buffers and attributes


def sizes_of(case: Sizes) -> dict[str, Any]:
    return {size.name: getattr(case, size.name) for size in fields(Sizes)}


def is_spiking(problem: Problem) -> TypeGuard[ScanProblem]:
    return isinstance(problem, ScanProblem) and problem.spiking


def is_random(problem: Problem) -> bool:
    """Whether a model of this problem draws random masks."""
    if isinstance(problem, ScanProblem):
        return problem.stochastic and problem.training
    if isinstance(problem, ModelProblem):
        return not problem.repeats and not problem.restarts
    return problem.dropout > 0 or problem.zoneout > 0


def without_randomness(problem: Problem) -> Problem:
    if isinstance(problem, ScanProblem):
        return replace(problem, training=not problem.stochastic)
    if isinstance(problem, ModelProblem):
        return replace(problem, restarts=not problem.repeats)
    return replace(problem, dropout=0.0, zoneout=0.0)


def weights_by_layer(problem: Problem) -> list[dict[str, Tensor]]:
    """The weights of each layer and direction, indexed as the states are, and named without their suffix."""
    layers: dict[str, dict[str, Tensor]] = {}
    for name, weight in problem.weights.items():
        kind, _, suffix = name.rpartition("_l")
        layers.setdefault(suffix, {})[kind] = weight
    return list(layers.values())


def copy_of(problem: AnyProblem, dtype: torch.dtype, device: torch.device) -> AnyProblem:
    """The same problem in fresh tensors, so that a model that modifies them cannot affect another."""

    def copy(tensor: Tensor) -> Tensor:
        belongs_on_host = tensor.is_cpu and problem.device.type == "cuda"  # such as the lengths for packing
        return cast(tensor, dtype, tensor.device if belongs_on_host else device)

    weights, inputs, grad_output = map_tensors(copy, (problem.weights, problem.inputs, problem.grad_output))
    return replace(problem, dtype=dtype, device=device, weights=weights, inputs=inputs, grad_output=grad_output)


def first_steps(problem: Problem, steps: int) -> Problem:
    """The start of a built-in cell's problem."""
    x, state = problem.inputs
    x = x[:steps].detach().requires_grad_(x.requires_grad)
    return replace(problem, seq_len=len(x), inputs=(x, state), grad_output=problem.grad_output[:steps])


def sequence_model(problem: Problem, forward: Callable[..., Any], params: Iterable[Tensor]) -> ModelDef:
    """The definition of a model that is called as torch.nn's are, and returns its output sequence first."""
    return ModelDef(
        inputs=problem.inputs,
        params=params,
        forward=forward,
        backward_setup=lambda result: (result[0], problem.grad_output),
        backward=torch.autograd.backward,
    )
