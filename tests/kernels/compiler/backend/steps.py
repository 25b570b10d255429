"""Small steps of the IR, written by hand."""

import torch

from fastrnn_kernels.compiler import ir
from fastrnn_kernels.compiler.backend import Signature
from fastrnn_kernels.compiler.ir import Node

H = 16
f = ir.pointwise


def state(index=0, width=H):
    return Node("state", (), index, width)


def block(index=0, number=0, width=H, op="input"):
    return Node(op, (), (index, number), width)


def gates(operand, index, count, width=H):
    matmul = Node("matmul", (operand,), index, width)
    return [Node("item", (matmul,), gate, width) for gate in range(count)]


def normalised(value):
    moments = Node("moments", (value,))
    mean, variance = (Node("item", (moments,), n) for n in range(2))
    return f("mul", f("sub", value, mean), f("rsqrt", f("add", variance, 1e-5)))


def reset_first_gru():
    h = state()
    r, z = (f("sigmoid", f("add", block(0, n), gate)) for n, gate in enumerate(gates(h, 0, 2)))
    n = f("tanh", f("add", block(0, 2), gates(f("mul", r, h), 1, 1)[0]))
    new = f("add", n, f("mul", z, f("sub", h, n)))
    return ir.Step((ir.Input(H, 3),), (), (ir.Weight(H, H, 2), ir.Weight(H, H, 1)), (new,), (new,))


def one_gate(activation):
    """h' = activation(x + h R)"""
    new = activation(f("add", block(), gates(state(), 0, 1)[0]))
    return ir.Step((ir.Input(H),), (), (ir.Weight(H, H, 1),), (new,), (new,))


def signature_of(step, dtype=torch.bfloat16, needs_grad=True):
    inputs, params, states, outputs = (
        (dtype,) * len(each) for each in (step.inputs, step.params, step.new_states, step.outputs)
    )
    return Signature(
        dtype, inputs, params, states, states, outputs, (needs_grad,) * len(inputs), (needs_grad,) * len(params)
    )
