"""Runs a step whose states the kernels take in parts: a stack of layers, such as nn.LSTM's, or complex numbers."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..compiler.frontend.aten.checks import with_checks_as_outputs
from ..compiler.frontend.aten.complex_states import split_complex_states
from ..compiler.frontend.aten.graph import Graph
from ..compiler.frontend.aten.unstacking import is_stacked, unstack_states
from ..compiler.program import Program
from .fusion import Fusion, Run
from .scan_call import ScanCall


class _Split(NamedTuple):
    take_apart: Callable[[Tensor], Sequence[Tensor]]
    join: Callable[[list[Tensor]], Tensor]


_WHOLE = _Split(lambda state: [state], lambda parts: parts[0])
_LAYERS = _Split(Tensor.unbind, torch.stack)
_COMPLEX = _Split(
    lambda state: torch.view_as_real(state.resolve_conj()).unbind(-1), lambda parts: torch.complex(*parts)
)


def fusions_of(graph: Graph) -> tuple[Fusion, Fusion]:
    """For calls without and with masks. With lengths or resets, the first axis of every state is the batch."""
    graph = with_checks_as_outputs(graph)
    if real := split_complex_states(graph):
        fusion = _SplitFusion(real, [_COMPLEX if state.dtype.is_complex else _WHOLE for state in graph.states])
        return fusion, fusion
    pairs = zip(graph.states, graph.new_states, strict=True)
    stacked = [new.shape == state.shape and is_stacked(new) for state, new in pairs]
    plain = Fusion(graph)
    if not any(stacked):
        return plain, plain
    return _SplitFusion(unstack_states(graph, stacked), [_LAYERS if each else _WHOLE for each in stacked]), plain


class _SplitFusion(Fusion):
    def __init__(self, graph: Graph, splits: list[_Split]) -> None:
        super().__init__(graph)
        self._splits = splits

    def runner(self, program: Program, call: ScanCall) -> Run:
        return functools.partial(self.run, program)

    def run(self, program: Program, captured: Sequence[Any], call: ScanCall) -> tuple[list[Tensor], list[Tensor]]:
        parts = [split.take_apart(state) for split, state in zip(self._splits, call.states, strict=True)]
        split_call = call._replace(states=[part for own in parts for part in own])
        outputs, last_parts = super().run(program, captured, split_call)
        last = iter(last_parts)
        return outputs, [split.join([next(last) for _ in own]) for split, own in zip(self._splits, parts, strict=True)]
