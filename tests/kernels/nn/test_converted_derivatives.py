"""Derivatives beyond the first, as people take them: a converted layer must give what torch's gives in fp64."""

import copy

import pytest
import torch
from torch import nn
from torch.autograd import functional
from torch.nn.utils.rnn import pack_padded_sequence

import fastrnn_kernels as fk
from tests.kernels.helpers import assert_close, flat

LAYERS = {
    "lstm": lambda: nn.LSTM(3, 8, batch_first=True),
    "projected": lambda: nn.LSTM(3, 8, proj_size=4),
    "gru": lambda: nn.GRU(3, 8, 2),
    "rnn": lambda: nn.RNN(3, 8, bidirectional=True),
}


def loss(layer, x):
    return sum(result.sin().sum() for result in flat(layer(x)).values())


def penalty_through_backward(layer, x):
    loss(layer, x).backward(create_graph=True)
    penalty = x.grad.square().sum() + layer.weight_hh_l0.grad.square().sum()
    return torch.autograd.grad(penalty, [x, *layer.parameters()])


def penalty_of_a_packed_input(layer, x):
    packed = pack_padded_sequence(x, [1, 2], layer.batch_first, enforce_sorted=False)
    (slope,) = torch.autograd.grad(loss(layer, packed), x, create_graph=True)
    return torch.autograd.grad((slope.norm() - 1).square(), list(layer.parameters()))


def vectorised_jacobian(layer, x):
    return functional.jacobian(lambda x: tuple(flat(layer(x)).values()), x, vectorize=True)


def vectorised_hessian(layer, x):
    return [functional.hessian(lambda x: loss(layer, x), x, vectorize=True)]


def step_of_meta_learning(layer, x):
    weights = dict(layer.named_parameters())
    gradients = torch.autograd.grad(loss(layer, x), list(weights.values()), create_graph=True)
    adapted = {
        name: weight - 0.1 * gradient for (name, weight), gradient in zip(weights.items(), gradients, strict=True)
    }
    y = torch.func.functional_call(layer, adapted, x)[0]
    return torch.autograd.grad(y.square().sum(), list(weights.values()))


@pytest.mark.filterwarnings("ignore:Using backward", "ignore:LSTM with projections")
@pytest.mark.parametrize(
    ("derivative", "name"),
    [
        (penalty_through_backward, "lstm"),
        (penalty_through_backward, "projected"),
        (penalty_of_a_packed_input, "rnn"),
        (vectorised_jacobian, "lstm"),
        (vectorised_jacobian, "projected"),
        (vectorised_hessian, "gru"),
        (step_of_meta_learning, "gru"),
    ],
)
def test_a_converted_layer_has_torch_s_derivative(derivative, name, device):
    theirs, x = LAYERS[name](), torch.randn(2, 2, 3)
    ours = fk.convert(copy.deepcopy(theirs).to(device), engine="triton")
    found = derivative(ours, x.to(device, copy=True).requires_grad_())
    exact = derivative(theirs.double(), x.double().requires_grad_())
    assert_close({n: tensor.cpu() for n, tensor in enumerate(found)}, dict(enumerate(exact)), 1e-4)


def test_a_projected_lstm_compiles_to_a_graph_that_does_not_grow_with_the_sequence(device):
    sizes = []

    def count_nodes(graph, inputs):
        sizes.append(len(graph.graph.nodes))
        return graph

    theirs = LAYERS["projected"]().to(device)
    for T in 2, 4:
        torch.compiler.reset()
        x = torch.randn(T, 2, 3, device=device)
        compiled = torch.compile(fk.convert(theirs), fullgraph=True, backend=count_nodes)
        torch.testing.assert_close(compiled(x), theirs(x))
    assert sizes[0] == sizes[1]
