"""Turns a state [L, B, H], as nn.LSTM has it, into L states [B, H], since the kernels need the batch in front."""

from __future__ import annotations

import functools
from dataclasses import replace

from . import graph
from .graph import Graph, Kind, Value
from .rewriting import with_operands


def is_stacked(new_state: Value) -> bool:
    """Whether the step makes this value by stacking matrices."""
    while new_state.op in ("cast", "detach"):
        new_state = new_state.args[0]
    parts = new_state.args[0] if new_state.op == "cat" and new_state.args[1] == 0 else [new_state]
    return len(new_state.shape) == 3 and all(x.op == "reshape" and x.shape == (1, *x.args[0].shape) for x in parts)


def unstack_states(step: Graph, stacked: list[bool]) -> Graph:
    """The same step, with the layers of each `stacked` state in its place."""
    copies: dict[Value, Value] = {}
    states = []
    for state, is_split in zip(step.states, stacked, strict=True):
        if is_split:
            like = replace(state, shape=state.shape[1:])
            layers = [graph.argument(like, state.kind, state.differentiable) for _ in range(state.shape[0])]
            copies[state] = graph.cat([graph.reshape(layer, (1, *layer.shape)) for layer in layers], 0)
        states += layers if is_split else [state]
    from_layers = graph.descendants(copies, [*step.outputs, *step.new_states])

    @functools.cache
    def layer_of(value: Value, index: int) -> Value:
        """`value[index]`, computed from that layer of the operands where the operator allows it."""
        shape = value.shape[1:]
        if value.op == "reshape" and value.shape == (1, *value.args[0].shape):
            return value.args[0]
        if value.op == "narrow" and value.args[1] == 0:
            return layer_of(value.args[0], value.args[2] + index * value.args[3])
        if value.op == "cat" and value.args[1] == 0:
            part, row = [(part, row) for part in value.args[0] for row in range(part.shape[0])][index]
            return graph.cast(layer_of(part, row), value.dtype)
        if value.kind == Kind.RECURRENT and (graph.is_pointwise(value) or value.op in ("cast", "detach")):
            copy = with_operands(value, lambda x: layer_of(x, index % x.shape[0]) if len(x.shape) == 3 else x)
            copy.shape = shape
            return copy
        return graph.reshape(graph.narrow(value, 0, index, 1), shape)

    for value in graph.ancestors([*step.outputs, *step.new_states], list(copies)):
        copy = with_operands(value, lambda operand: copies.get(operand, operand))
        if value in from_layers and copy.op == "reshape" and copy.args[0].shape == (1, *copy.shape[-2:]):
            copy = graph.reshape(layer_of(copy.args[0], 0), copy.shape) if len(copy.args[0].shape) == 3 else copy
        copies[value] = copy
    new_states = []
    for new, is_split in zip([copies.get(new, new) for new in step.new_states], stacked, strict=True):
        new_states += [layer_of(new, index) for index in range(new.shape[0])] if is_split else [new]
    return step._replace(states=states, outputs=[copies.get(y, y) for y in step.outputs], new_states=new_states)
