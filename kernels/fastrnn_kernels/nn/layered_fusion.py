"""Runs a step whose state is a stack of layers, such as nn.LSTM's [L, B, H], with a state for each layer."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..compiler.frontend.aten.graph import Graph
from ..compiler.frontend.aten.unstacking import is_stacked, unstack_states
from .fusion import Fusion
from .scan_call import ScanCall


def fusions_of(graph: Graph) -> tuple[Fusion, Fusion]:
    """For calls without and with masks. With lengths or resets, the first axis of every state is the batch."""
    pairs = zip(graph.states, graph.new_states, strict=True)
    stacked = [new.shape == state.shape and is_stacked(new) for state, new in pairs]
    plain = Fusion(graph)
    return _LayeredFusion(graph, stacked) if any(stacked) else plain, plain


class _LayeredFusion(Fusion):
    def __init__(self, graph: Graph, stacked: list[bool]) -> None:
        super().__init__(unstack_states(graph, stacked))
        self._stacked = stacked

    def run(self, captured: Sequence[Any], call: ScanCall) -> tuple[list[Tensor], list[Tensor]]:
        pairs = list(zip(call.states, self._stacked, strict=True))
        layers = [layer for state, is_split in pairs for layer in (state.unbind() if is_split else [state])]
        outputs, last_layers = super().run(captured, call._replace(states=layers))
        last = iter(last_layers)
        return outputs, [
            torch.stack([next(last) for _ in range(len(state))]) if is_split else next(last)
            for state, is_split in pairs
        ]
