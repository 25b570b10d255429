"""Runs a step of the compiler's IR as a loop in torch, and checks on the way that the step keeps the IR's rules.

`run_steps` has the signature of the kernels' own. Unlike them it takes float64, and then computes in it.
"""

import torch

from fastrnn_kernels.compiler import ir


def run_steps(
    step, inputs, params, weights, states, *, T, dtype, lengths=None, resets=None, reverse=False, output_dtypes, state_dtypes
):  # fmt: skip
    B, device = len(states[0]), states[0].device
    _check_tensors(step, inputs, params, weights, states, T, B)
    wide = torch.promote_types(dtype, torch.float32)
    inputs, params, states = (
        [x if x.dtype == torch.bool else x.to(wide) for x in xs] for xs in (inputs, params, states)
    )
    weights = [_rounded(weight.to(wide), dtype) for weight in weights]
    nodes = ir.topological_order([*step.new_states, *step.outputs])
    outputs = []
    with torch.autocast(device.type, enabled=False):
        for t in reversed(range(T)) if reverse else range(T):
            active = torch.ones(B, 1, dtype=torch.bool, device=device) if lengths is None else (t < lengths)[:, None]
            entering = states if resets is None else [state.masked_fill(resets[t, :, None], 0) for state in states]
            tensors = {
                "state": [_detached_where(~active, state) for state in entering],
                "input": [_detached_where(~active, x[t]) for x in inputs],
                "param": [_detached_where(~active, param.expand(B, -1)) for param in params],
            }
            values = _Step(step, tensors, weights, dtype, active).evaluate(nodes, {})
            states = [torch.where(active, values[new], old) for new, old in zip(step.new_states, states, strict=True)]
            outputs.append([torch.where(active, values[output], 0) for output in step.outputs])
    sequences = [torch.stack(rows[::-1] if reverse else rows) for rows in zip(*outputs, strict=True)]
    return (
        [y.to(kind) for y, kind in zip(sequences, output_dtypes, strict=True)],
        [state.to(kind) for state, kind in zip(states, state_dtypes, strict=True)],
    )


def _check_tensors(step, inputs, params, weights, states, T, B):
    assert [x.shape for x in inputs] == [(T, B, x.blocks * x.width or 1) for x in step.inputs]
    assert [p.shape for p in params] == [(*[B] * p.batched, p.blocks * p.width or 1) for p in step.params]
    assert [w.shape for w in weights] == [(w.gates * w.width, w.operand_width // w.heads) for w in step.weights]
    assert [state.shape for state in states] == [(B, node.width) for node in step.new_states]
    for tensor, spec in zip([*inputs, *params], [*step.inputs, *step.params], strict=True):
        assert tensor.dtype == torch.bool if spec.is_bool else tensor.is_floating_point()
    assert all(param.width or param.batched for param in step.params)
    assert all(1 <= weight.gates <= 8 for weight in step.weights)
    assert all(node.width and not node.is_bool for node in [*step.new_states, *step.outputs])
    products = [node.attr for node in ir.topological_order([*step.new_states, *step.outputs]) if node.op == "matmul"]
    assert len(products) == len(set(products)), "each weight belongs to one matmul"


def _detached_where(mask, tensor):
    return torch.where(mask, tensor.detach(), tensor)


def _rounded(tensor, dtype):
    return tensor.to(dtype).to(tensor.dtype)


class _Step:
    def __init__(self, step, tensors, weights, dtype, active):
        self.step, self.tensors, self.weights, self.dtype, self.active = step, tensors, weights, dtype, active
        self.like = tensors["state"][0]

    def evaluate(self, nodes, values):
        for node in nodes:
            values[node] = value = self.compute(node, [values[arg] for arg in node.args], values)
            if node.op not in ("matmul", "moments"):
                assert value.shape == (len(self.like), node.width or 1), f"{node.op} has the wrong width"
                assert (value.dtype == torch.bool) == node.is_bool, f"{node.op} has the wrong type"
        return values

    def compute(self, node, args, values):
        match node.op:
            case "state":
                return self.tensors["state"][node.attr]
            case "input" | "param":
                index, block = node.attr
                return self.tensors[node.op][index].split(node.width or 1, 1)[block]
            case "constant":
                return self.like.new_full((len(self.like), 1), node.attr, dtype=torch.bool if node.is_bool else None)
            case "matmul":
                return self.matmul(args[0], self.step.weights[node.attr], self.weights[node.attr])
            case "moments" | "row_sum":
                assert all(arg.width and not arg.is_bool for arg in node.args)
                row = torch.cat(args, 1)
                if node.op == "row_sum":
                    return row.sum(1, keepdim=True)
                return row.mean(1, keepdim=True), row.var(1, correction=0, keepdim=True)
            case "item":
                return args[0][node.attr]
            case "broadcast":
                assert node.args[0].width == 0
                return args[0].expand(-1, node.width)
            case "detach":
                return args[0].detach()
            case "custom":
                return _Custom.apply(self, node, dict(values), *args)
            case "to_float":
                return args[0].to(self.like.dtype)
        assert len(args) == ir.POINTWISE[node.op]
        numbers = () if node.op.startswith("logical") else node.args[1:] if node.op == "where" else node.args
        assert not any(arg.is_bool for arg in numbers), f"{node.op} takes no booleans"
        return getattr(torch, node.op)(*args)

    def matmul(self, operand, spec, weight):
        assert operand.shape[1] == spec.operand_width
        operand = _rounded(torch.where(self.active, operand, 0), self.dtype).unflatten(1, (spec.heads, -1))
        weight = weight.reshape(spec.gates, spec.heads, spec.width // spec.heads, -1)
        return torch.einsum("bhk,ghjk->gbhj", operand, weight).flatten(2).unbind()


class _Custom(torch.autograd.Function):
    @staticmethod
    def forward(ctx, step, node, values, value, *inputs):
        ctx.step, ctx.node, ctx.values = step, node, values
        return value.clone()

    @staticmethod
    def backward(ctx, arriving):
        cotangent, gradients = ctx.node.attr
        values = ctx.values | {cotangent: arriving}
        ctx.step.evaluate(ir.topological_order([node for node in gradients if node is not None], values), values)
        return None, None, None, None, *(values.get(node) for node in gradients)
