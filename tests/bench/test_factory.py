"""`fastrnn_bench.factory`: fastrnns's creators and helpers."""

import pytest
import torch

from fastrnn_bench import factory
from fastrnn_bench.models.tensors import tensors_in

SIZES = {"seqLength": 10, "inputSize": 5, "hiddenSize": 6, "miniBatch": 3, "device": "cpu", "seed": 17}


def train(model):
    """Four iterations as fastrnns runs them, which gets TorchScript past its optimisations."""
    for _ in range(4):
        for param in model.params:
            param.grad = None
        result = model.forward(*model.inputs)
        model.backward(*model.backward_setup(result, 1))
    return result, [param.grad for param in model.params]


@pytest.mark.parametrize("layers", [1, 2])
@pytest.mark.parametrize("name", ["lstm", "lstm_premul", "lstm_premul_bias", "lstm_multilayer"])
def test_a_creator_equals_nn_lstm_under_one_seed(name, layers):
    (y, state), gradients = train(factory.pytorch_lstm_creator(numLayers=layers, **SIZES))
    state = [half[-1:] for half in state] if name == "lstm_multilayer" else state
    ours = train(getattr(factory, f"{name}_creator")(numLayers=layers, **SIZES))
    torch.testing.assert_close(list(tensors_in(ours)), [y, *state, *gradients])


@pytest.mark.parametrize("layers", [1, 2])
def test_the_simple_creator_gives_the_last_state(layers):
    (_, (h, c)), _ = train(factory.pytorch_lstm_creator(numLayers=layers, **SIZES))
    result, gradients = train(factory.lstm_simple_creator(numLayers=layers, **SIZES))
    torch.testing.assert_close(result, (h[-1], c[-1]))
    assert len(list(tensors_in(gradients))) == 4 * layers


def test_the_varlen_creators_agree_and_lengths_need_no_seed():
    packed = train(factory.varlen_pytorch_lstm_creator(numLayers=2, **SIZES))
    (ys, (hs, cs)), gradients = train(factory.varlen_lstm_creator(numLayers=2, **SIZES))
    joined = torch.nn.utils.rnn.pad_sequence(ys)[:, :, 0], torch.cat(hs, 1), torch.cat(cs, 1)
    torch.testing.assert_close([*joined, *gradients], list(tensors_in(packed)))

    first, second = (factory.varlen_lstm_inputs(inputSize=1, hiddenSize=1, miniBatch=999, device="cpu") for _ in "12")
    assert [len(sequence) for sequence in first[0]] == first[1].tolist() == second[1].tolist()
    assert set(first[1].tolist()) == set(range(30, 100))


def test_the_creators_with_listed_states_run_every_layer():
    plain, decomposed = (train(factory.lnlstm_creator(numLayers=2, decompose_layernorm=on, **SIZES)) for on in (0, 1))
    torch.testing.assert_close(plain, decomposed, rtol=0.02, atol=0.02)  # they differ by eps
    dropping = factory.dropoutlstm_creator(numLayers=2, **SIZES)
    for ((y, states), gradients), count in (plain, 16), (train(dropping), 8):
        assert y.shape == (10, 3, 6) and [h.shape for h, _ in states] == [(3, 6)] * 2
        assert len(list(tensors_in(gradients))) == count
    assert not torch.equal(*(dropping.forward(*dropping.inputs)[0] for _ in range(2)))


def test_the_lower_bound_the_cnn_and_the_helpers():
    lower_bound = factory.layernorm_pytorch_lstm_creator(**SIZES)
    assert lower_bound.backward is None
    torch.testing.assert_close(lower_bound.forward(*lower_bound.inputs)[1][1].mean(-1), torch.zeros(1, 3))

    def arch():
        return torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten(), torch.nn.Linear(3, 7))

    logits, gradients = train(factory.imagenet_cnn_creator(arch)(**SIZES))
    assert [tensor.shape for tensor in (logits, *gradients)] == [(32, 7), (7, 3), (7,)]

    weights = torch.nn.LSTM(2, 2, 3).all_weights
    assert [tuple(kind.shape) for kind in factory.stack_weights(weights)] == [(3, 8, 2)] * 2 + [(3, 8)] * 2
