"""The loops over a registered cell."""

import types
from collections.abc import Callable
from typing import Any, Final

import torch
from torch import Tensor, nn

from fastrnn_bench.models.tensors import stack, tensors_in, unstack

State = Any  # `typed_loop_class` replaces this with a tensor or a tuple of them


class StepLoop:
    """The loop for inputs, states and outputs of any nesting."""

    def __init__(self, cell: Callable[..., Any], returns_output: bool) -> None:
        self.cell, self.returns_output = cell, returns_output

    def __call__(self, xs: Any, state: Any) -> tuple[Any, Any]:
        ys = []
        for x in unstack(xs):
            y, state = output_and_state(self.cell(x, state), self.returns_output)
            ys.append(y)
        return stack(ys), state


def output_and_state(result: Any, returns_output: bool) -> tuple[Any, Any]:
    return result if returns_output else (next(tensors_in(result)), result)


class CellLoop(nn.Module):
    """The loop of a cell from `register_cell`, in the subset of Python that TorchScript compiles."""

    returns_output: Final[bool]  # TorchScript compiles only the branch that a constant selects

    def __init__(self, cell: Callable[..., Any], returns_output: bool) -> None:
        super().__init__()
        self.cell, self.returns_output = cell, returns_output

    def forward(self, xs: Tensor, state: State) -> tuple[Tensor, State]:
        ys = []
        for x in xs.unbind(0):
            if self.returns_output:
                y, state = self.cell(x, state)
            else:
                state = self.cell(x, state)
                y = state if isinstance(state, Tensor) else state[0]
            ys.append(y)
        return torch.stack(ys), state


def typed_loop_class(states: int) -> type[CellLoop]:
    """A subclass of `CellLoop` whose `State` is the type of that many states, which TorchScript has to know.

    torch compiles a class once, and its executor stays specialised to the shapes and the grad mode that it saw first.
    A new class for every model avoids that.
    """
    state = Tensor if states == 1 else types.GenericAlias(tuple, (Tensor,) * states)
    forward = types.FunctionType(CellLoop.forward.__code__, globals() | {"State": state})
    return type("CellLoop", (CellLoop,), {"forward": forward, "__annotations__": CellLoop.__annotations__})
