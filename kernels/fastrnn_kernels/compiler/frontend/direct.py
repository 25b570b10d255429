"""Traces a built-in cell, whose tensors are already laid out as the kernels want them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import ir
from ..ir import Node
from . import _compat, trees
from .aten import graph
from .aten.graph import Graph, Kind, Value
from .aten.recorder import Recorder
from .lowering import draft, indexing, packing
from .lowering.lower import lower
from .refusal import Refusal


class Sources(NamedTuple):
    """For each of a step's tensors, its position among those that were given. Tensors that are never read are absent."""

    inputs: tuple[int, ...]  # in `inputs`
    params: tuple[int, ...]  # in `params`
    weights: tuple[int, ...]  # in `params`


def trace_step(
    function: Callable[..., Any], inputs: Sequence[Any], states: Sequence[Tensor], params: Sequence[Any]
) -> tuple[ir.Step, Sources]:
    """The step that `function(inputs, states, params)` computes, with nothing moved out of the loop and no guards.

    The function returns its new states, the first of which is then the output, or `(outputs, new_states)`. Only the
    examples' shapes, and whether they are boolean, matter. Inputs are one step's rows [B, blocks * width] or [B, 1], and
    B must be at least 2. Params have the shapes of `ir.Param` and `ir.Weight`. Whatever is not a tensor, such as None
    or a number, reaches the function as it is.
    """
    if states[0].shape[0] < 2:
        raise ValueError("trace_step needs a batch of at least 2, to tell a param that has a row for each sequence")
    step = _record(function, inputs, states, params)
    lowered = lower(step, step.outputs, [torch.float32], hoist=False)
    if any(len(parts) > 1 for parts in (*lowered.state_parts, *lowered.output_parts)):
        raise Refusal("a state or an output is a concatenation")

    tables: dict[str, dict[Any, int]] = {"input": {}, "param": {}, "matmul": {}}
    places = {}
    for node in draft.all_nodes(lowered.nodes):
        if node.op in ("load", "product"):
            op, spec, value, block = _block(node, len(states[0])) if node.op == "load" else _gate(node)
            position = (step.inputs if op == "input" else step.tensors).index(value)
            places[node] = op, tables[op].setdefault((spec, position, node.args), len(tables[op])), block
    specs = ([spec for spec, _, _ in table] for table in tables.values())
    positions = (tuple(position for _, position, _ in table) for table in tables.values())
    return packing.finish(lowered, places, *specs), Sources(*positions)


def _record(function: Callable[..., Any], *groups: Sequence[Any]) -> Graph:
    """Runs the function on the CPU. Meta and fake tensors would import much of torch's compiler."""
    recorder = Recorder()

    def stand_in(given: Any, kind: Kind) -> Any:
        if not isinstance(given, Tensor):
            return given
        tensor = torch.empty(
            given.shape, dtype=torch.bool if given.dtype == torch.bool else torch.float32, device="cpu"
        )
        recorder.bind(tensor, graph.argument(tensor, kind, tensor.is_floating_point()), "an argument")
        return tensor

    with _compat.without_dispatch_modes(), torch.inference_mode(False), torch.autocast("cpu", enabled=False):
        kinds = Kind.SEQUENCE, Kind.RECURRENT, Kind.FIXED
        arguments = [tuple(stand_in(x, kind) for x in group) for group, kind in zip(groups, kinds, strict=True)]
        with torch.enable_grad(), recorder:
            output, new_states = trees.split_result(function(*arguments), arguments[1])
    everything = *arguments, trees.leaves(output), new_states
    return Graph(*([recorder.value_of(x) if isinstance(x, Tensor) else x for x in group] for group in everything))


def _block(load: Node, B: int) -> tuple[str, Any, Value, int]:
    value, (rows, units) = load.attr
    batched = value.kind == Kind.SEQUENCE or any(rows)
    size, width = value.numel // B if batched else value.numel, len(units)
    block = units[0] // width
    is_whole = size == 1 or (load.width and not size % width)
    if not is_whole or units != _span(block, width) or (batched and rows != indexing.whole(B, size).rows):
        raise Refusal(f"a tensor of shape {list(value.shape)} is not read in equal, contiguous blocks")
    if value.kind == Kind.SEQUENCE:
        return "input", ir.Input(load.width, size // width, load.is_bool), value, block
    return "param", ir.Param(load.width, size // width, batched, load.is_bool), value, block


def _gate(product: Node) -> tuple[str, Any, Value, int]:
    (value, (rows, units)), heads, _ = product.attr
    width, columns = product.width, len(units)
    gate, gates = (rows[0] + units[0]) // (width * columns), value.numel // (width * columns)
    starts = tuple(row * columns for row in _span(gate, width))
    is_plain = tuple(row + units[0] for row in rows) == starts and units == tuple(range(units[0], units[0] + columns))
    if value.op != "argument" or not is_plain or gates * width * columns != value.numel or gates > packing.MAX_GATES:
        raise Refusal("a weight is not a given matrix [gates * width, operand width / heads]")
    return "matmul", ir.Weight(columns * heads, width, gates, heads), value, gate


def _span(block: int, width: int) -> tuple[int, ...]:
    return tuple(range(block * width, (block + 1) * width))
