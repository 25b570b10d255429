"""Stacks loops over time into several layers and two directions."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

Layer = Callable[..., Any]  # (x, *states, *weights) -> (y, *states), with states of [B, H]
Wrap = Callable[[Callable[..., Any]], Callable[..., Any]]  # is applied to one step of a loop, as torch.compile is


@dataclass(frozen=True)
class Stack:
    """Is called like torch.nn's recurrent modules, with each layer's weights as a third argument."""

    layers: Sequence[Layer]  # indexed as the states are: by layer, and then by direction
    bidirectional: bool = False
    dropout: float = 0.0

    def __call__(self, x: Tensor, state: Any, weights: Sequence[Iterable[Any]]) -> tuple[Tensor, Any]:
        single = isinstance(state, Tensor)
        initial = [state] if single else state
        finals = []

        def run(index: int, sequence: Tensor) -> Tensor:
            y, *final = self.layers[index](sequence, *(states[index] for states in initial), *weights[index])
            finals.append(final)
            return y

        for k in range(0, len(self.layers), 1 + self.bidirectional):
            if k and self.dropout:
                x = functional.dropout(x, self.dropout)
            x = torch.cat([run(k, x), run(k + 1, x.flip(0)).flip(0)], dim=2) if self.bidirectional else run(k, x)
        last = tuple(map(torch.stack, zip(*finals, strict=True)))
        return x, last[0] if single else last
