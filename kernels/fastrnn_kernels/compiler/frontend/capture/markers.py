"""Calls a cell between two marker functions, which stay whole in Dynamo's graph, and cuts the step out of that graph.

The step's input and state are made inside the graph, so Dynamo guards neither T nor any stride, and sees a state that
needs a gradient even if the first one does not. Otherwise it would drop the backward of an autograd.Function.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from .... import _compat
from .. import trees
from ..aten.graph import Row, has_gradient
from .layers import SUBSTITUTES


class StepModule(NamedTuple):
    """`module(*inputs, *states, *captured)` returns the step's outputs and its new states, as two lists."""

    module: fx.GraphModule
    inputs: list[Row]
    states: list[Row]
    captured: list[int]  # positions among the arguments of Dynamo's graph
    numbers: list[int]  # those of them that are a Python float in a tensor, which the module takes as the float
    passed: Any  # the positions of the tensors that `trace_step` was given as `passed`, nested alike


_steps: weakref.WeakKeyDictionary[fx.GraphModule, StepModule] = weakref.WeakKeyDictionary()


@torch.compiler.allow_in_graph
def _enter(inputs: Sequence[Row], states: Sequence[Row]) -> list[Tensor]:
    return [
        torch.empty(shape, dtype=dtype, device=device, requires_grad=has_gradient(dtype)).clone()
        for shape, dtype, device in (*inputs, *states)
    ]


@torch.compiler.allow_in_graph
def _leave(outputs: list[Tensor], new_states: list[Tensor], passed: Any) -> list[Tensor]:
    """Tensors like the results of the whole scan. `passed` starts with the sequences, if there are any."""
    T = passed[0][0].shape[0] if passed else 1
    results = [*(y.expand(T, *y.shape) for y in outputs), *new_states]
    return [result.clone(memory_format=torch.contiguous_format) for result in results]


@torch.compiler.assume_constant_result
def _patch_dynamo(on: bool) -> bool:
    """Dynamo runs this while it traces."""
    if on:
        _compat.dynamo.patch_tracing(SUBSTITUTES)
    else:
        _compat.dynamo.unpatch_tracing()
    return on


def trace_step(
    cell: Callable[..., Any], nesting: Any, inputs: Sequence[Row], states: Sequence[Row], passed: Any = ()
) -> tuple[list[Tensor], Any]:
    """For Dynamo to trace. Returns tensors like the scan's outputs and last states, and how the outputs are nested.

    A state may change its dtype in the first steps, as under autocast. The step that counts is the one that keeps it.
    """
    _patch_dynamo(True)
    for _ in range(len(states) + 1):
        output, new_states = trees.call_cell(cell, nesting, _enter(inputs, states))
        if [new.dtype for new in new_states] == [dtype for _, dtype, _ in states]:
            break
        states = [(row[0], new.dtype, row[2]) for row, new in zip(states, new_states, strict=True)]
    _patch_dynamo(False)
    return _leave(trees.leaves(output), new_states, passed), trees.nesting_of(output)


@torch.compiler.assume_constant_result
def _python_draws() -> int:
    return _compat.dynamo.python_draws()


def trace_step_in_graph(*arguments: Any) -> tuple[list[Tensor], Any]:
    """`trace_step` under the caller's torch.compile, which would draw from Python's `random` once for all steps."""
    before = _python_draws()
    results = trace_step(*arguments)
    if _python_draws() != before:
        _compat.dynamo.break_graph()
    return results


def cut(traced: fx.GraphModule) -> StepModule:
    """The part of a graph of `trace_step` that lies between its last two markers. One graph always gives one module."""
    if traced not in _steps:
        _steps[traced] = _cut(traced)
    return _steps[traced]


def _cut(traced: fx.GraphModule) -> StepModule:
    nodes = list(traced.graph.nodes)
    enter, leave = ([node for node in nodes if node.target is marker][-1] for marker in (_enter, _leave))
    inputs, states = ([(tuple(shape), dtype, device) for shape, dtype, device in rows] for rows in enter.args)
    arguments = [node for node in nodes if node.op == "placeholder"]

    kept = set(nodes[nodes.index(enter) + 1 : nodes.index(leave)]) - set(enter.users)
    kept.update(leave.args[0], leave.args[1])
    for node in reversed(nodes):
        if node in kept and node not in enter.users:
            kept.update(node.all_input_nodes)

    graph = fx.Graph()
    rows = [graph.placeholder(f"row_{position}") for position in range(len(inputs) + len(states))]
    copies = {item: rows[item.args[1]] for item in enter.users}
    captured = [position for position, node in enumerate(arguments) if node in kept]
    copies |= {arguments[position]: graph.placeholder(f"captured_{position}") for position in captured}
    unwrapped = {node: node.args[0] for node in nodes if node in kept and _compat.dynamo.unwraps_float(node)}
    copies |= {node: copies[tensor] for node, tensor in unwrapped.items()}
    for node in nodes:
        if node in kept and node not in copies:
            copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple([copies[node] for node in results] for results in leave.args[:2]))
    passed = fx.node.map_arg(leave.args[2], arguments.index)
    numbers = [position for position in captured if arguments[position] in unwrapped.values()]
    return StepModule(fx.GraphModule(traced, graph), inputs, states, captured, numbers, passed)
