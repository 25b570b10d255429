"""Runs a chain as a loop in torch, which autograd can differentiate any number of times.

It defines what the executor and the kernels compute, and gives their second derivatives. Unlike them it takes float64.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from . import ir
from .ir import Node
from .program import Chain, GeneralRecurrence, Projection, Recurrence, Tensors


def run_chain(chain: Chain, T: int, operands: Sequence[Any]) -> list[Tensor]:
    tensors: Tensors = {None: None, **dict(zip(chain.operands, operands, strict=True))}
    with torch.autocast(operands[0].device.type, enabled=False):
        for stage in chain.stages:
            if isinstance(stage, Projection):
                x, weight, bias, gain = (tensors[name] for name in stage.operands)
                y = functional.linear(x, weight, bias)
                tensors[stage.result] = y if gain is None else torch.layer_norm(y, gain.shape, gain, None, stage.eps)
            elif isinstance(stage, GeneralRecurrence):
                _run_general(stage, tensors, T)
            else:
                _run_recurrence(stage, chain, tensors, T, operands[0])
    return [tensors[name] for name in chain.results]


def _run_general(stage: GeneralRecurrence, tensors: Tensors, T: int) -> None:
    step, reverse, rows = stage.step, stage.engine.reverse, []
    arguments = dict(zip(step.arguments, [tensors[name] for name in stage.operands], strict=True))
    sequences = {value: arguments[value].unbind() for value in step.inputs}
    for t in reversed(range(T)) if reverse else range(T):
        values = step.evaluate(arguments | {value: sequence[t] for value, sequence in sequences.items()}, {})
        arguments |= {state: values[new] for state, new in zip(step.states, step.new_states, strict=True)}
        rows.append([values[output] for output in step.outputs])
    outputs = [torch.stack(ys[::-1] if reverse else ys) for ys in zip(*rows, strict=True)]
    tensors.update(zip([*stage.outputs, *stage.last_states], [*outputs, *map(arguments.get, step.states)], strict=True))


def _run_recurrence(stage: Recurrence, chain: Chain, tensors: Tensors, T: int, first: Tensor) -> None:
    """Adds its results to the tensors. `first` is the chain's first operand, which tells B and the device."""

    def given(names: Sequence[Any]) -> list[Tensor]:
        shapes = (chain.specs[name].at(T, first.shape[-2]) for name in names)
        return [
            first.new_zeros(shape) if tensors[x] is None else tensors[x] for x, shape in zip(names, shapes, strict=True)
        ]

    dtypes, states = stage.cell.signature, given(stage.first_states)
    outputs, states = run_steps(
        stage.step,
        given(stage.inputs),
        given(stage.params),
        given(stage.matrices),
        [state[stage.index] for state in states] if stage.stacked else states,
        T=T,
        dtype=dtypes.dtype,
        lengths=tensors[stage.lengths],
        resets=tensors[stage.resets],
        reverse=stage.reverse,
    )
    states = [state[None] for state in states] if stage.stacked else states
    for names, results, axis in (stage.outputs, outputs, -1), (stage.last_states, states, 0):
        for name, result in zip(names, results, strict=True):
            result = result.to(chain.specs[name].dtype)
            tensors[name] = torch.cat([tensors[name], result], axis) if name in tensors else result


def run_steps(
    step: ir.Step,
    inputs: Sequence[Tensor],
    params: Sequence[Tensor],
    weights: Sequence[Tensor],
    states: Sequence[Tensor],
    *,
    T: int,
    dtype: torch.dtype,
    lengths: Tensor | None = None,
    resets: Tensor | None = None,
    reverse: bool = False,
) -> tuple[list[Tensor], list[Tensor]]:
    """The outputs and the last states, in fp32 or wider. Both factors of a product are rounded to `dtype`."""
    B = len(states[0])
    wide = torch.promote_types(dtype, torch.float32)
    inputs, params, states = (
        [x if x.dtype == torch.bool else x.to(wide) for x in tensors] for tensors in (inputs, params, states)
    )
    weights = [_rounded(weight.to(wide), dtype) for weight in weights]
    sequences = [x.unbind() for x in inputs]
    nodes = ir.topological_order([*step.new_states, *step.outputs])
    outputs = []
    for t in reversed(range(T)) if reverse else range(T):
        active = None if lengths is None else (t < lengths)[:, None]
        entering = states if resets is None else [state.masked_fill(resets[t, :, None], 0) for state in states]
        leaves = {"state": entering, "input": [x[t] for x in sequences], "param": [p.expand(B, -1) for p in params]}
        leaves = {op: [_where(active, x, x.detach()) for x in tensors] for op, tensors in leaves.items()}
        values = _OneStep(step, leaves, weights, dtype, active).evaluate(nodes, {})
        states = [_where(active, values[new], old) for new, old in zip(step.new_states, states, strict=True)]
        outputs.append([_where(active, values[output], 0) for output in step.outputs])
    return [torch.stack(rows[::-1] if reverse else rows) for rows in zip(*outputs, strict=True)], list(states)


def _where(active: Tensor | None, value: Tensor, otherwise: Tensor | float) -> Tensor:
    return value if active is None else torch.where(active, value, otherwise)


def _rounded(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to(dtype).to(tensor.dtype)


@dataclass
class _OneStep:
    step: ir.Step
    leaves: dict[str, list[Tensor]]
    weights: Sequence[Tensor]
    dtype: torch.dtype
    active: Tensor | None

    def evaluate(self, nodes: Sequence[Node], values: dict[Node, Any]) -> dict[Node, Any]:
        for node in nodes:
            values[node] = self.compute(node, [values[arg] for arg in node.args], values)
        return values

    def compute(self, node: Node, args: list[Any], values: dict[Node, Any]) -> Any:
        like = self.leaves["state"][0]
        match node.op:
            case "state":
                return self.leaves["state"][node.attr]
            case "input" | "param":
                index, block = node.attr
                return self.leaves[node.op][index].narrow(1, block * node.width, node.width or 1)
            case "constant":
                return like.new_full((len(like), 1), node.attr, dtype=torch.bool if node.is_bool else None)
            case "matmul":
                return self.matmul(args[0], self.step.weights[node.attr], self.weights[node.attr])
            case "row_sum":
                return torch.cat(args, 1).sum(1, keepdim=True)
            case "moments":
                return torch.var_mean(torch.cat(args, 1), 1, correction=0, keepdim=True)[::-1]
            case "item":
                return args[0][node.attr]
            case "broadcast":
                return args[0].expand(-1, node.width)
            case "detach":
                return args[0].detach()
            case "custom":
                return _Custom.apply(self, node, dict(values), *args)
            case "clamp_min" | "clamp_max":
                x, bound = args
                inside, outside = (x >= bound, x < bound) if node.op == "clamp_min" else (x <= bound, x > bound)
                return torch.where(inside, x, torch.where(outside, bound, (x + bound).detach()))
            case "to_float":
                return args[0].to(like.dtype)
        return getattr(torch, node.op)(*args)

    def matmul(self, operand: Tensor, spec: ir.Weight, weight: Tensor) -> tuple[Tensor, ...]:
        operand = _rounded(_where(self.active, operand, 0), self.dtype).unflatten(1, (spec.heads, -1))
        weight = weight.reshape(spec.gates, spec.heads, spec.width // spec.heads, -1)
        return torch.einsum("bhk,ghjk->gbhj", operand, weight).flatten(2).unbind()


class _Custom(torch.autograd.Function):
    """Where a custom gradient reads the node's value, it reads this Function's result, as a saved output does."""

    @staticmethod
    def forward(ctx: Any, step: _OneStep, node: Node, values: dict[Node, Any], value: Tensor, *inputs: Tensor) -> Any:
        ctx.step, ctx.node, ctx.values = step, node, values
        result = value.clone()
        ctx.save_for_backward(result)
        return result

    @staticmethod
    def backward(ctx: Any, arriving: Tensor) -> Any:
        cotangent, gradients = ctx.node.attr
        values = ctx.values | {cotangent: arriving, ctx.node.args[0]: ctx.saved_tensors[0]}
        ctx.step.evaluate(ir.topological_order([node for node in gradients if node is not None], values), values)
        return None, None, None, None, *(values.get(node) for node in gradients)
