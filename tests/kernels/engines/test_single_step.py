"""A sequence of one step, as in decoding."""

import pytest
import torch

import fastrnn_kernels as fk
from tests.kernels.helpers import EPSILONS, as_state, assert_close, build, flat, inputs_for, twin


@pytest.fixture(autouse=True)
def inference(poisoned_memory):
    with torch.no_grad():
        yield


@pytest.mark.parametrize(
    ("name", "precision", "sizes", "options"),
    [
        ("lstm", "fp32", (3, 5, 19), {"num_layers": 3, "batch_first": True}),
        ("lstm", "tf32", (17, 128, 32), {"zoneout": 0.25}),
        ("gru", "fp16", (2, 130, 33), {"num_layers": 2, "dropout": 0.5}),
        ("tanh", "bf16", (1, 16, 144), {"bias": False}),
        ("relu", "fp32", (2, 1, 1), {}),
    ],
)
def test_steps_with_a_carried_state_follow_the_whole_sequence(name, precision, sizes, options, device):
    module = build(name, *sizes[1:], device, precision, **options).eval()
    x, _ = inputs_for(module, 3, sizes[0])
    time, resets = int(module.batch_first), torch.rand(x.shape[:2], device=device) < 0.3
    state, ys = None, []
    for one, reset in zip(x.split(1, time), resets.split(1, time), strict=True):
        assert fk.explain(module, one, state, resets=reset).backend == "triton-single"
        y, state = module(one, state, resets=reset)
        ys.append(y)
    exact = twin(module, dtype=torch.float64)(x.double(), resets=resets)
    assert_close(flat((torch.cat(ys, time), state)), flat(exact), 1e-6 + 2 * EPSILONS[precision])


def test_strided_arguments_are_read_right_and_the_results_share_no_memory(device):
    module = build("lstm", 6, 20, device)
    plain, module.weight_hh_l0.data = twin(module), module.weight_hh_l0.mT.contiguous().mT
    x, states = inputs_for(module, 1, 6)
    args = x[:, ::2], as_state([state[:, 1::2] for state in states])
    results = flat(module(*args))
    assert_close(results, flat(plain(*args)), 1e-6)
    assert len({tensor.untyped_storage().data_ptr() for tensor in results.values()}) == 3


@pytest.mark.parametrize(
    ("name", "options", "call"),
    [
        ("lstm", {"zoneout": 0.5}, {}),
        ("gru", {"bidirectional": True}, {}),
        ("gru", {}, {"lengths": [0, 1]}),
        ("ln_lstm_bare", {}, {}),
        ("ln_gru", {}, {}),
        ("indrnn", {}, {}),
    ],
)
def test_what_the_single_launch_cannot_do_is_left_to_the_loops(name, options, call, device):
    module = build(name, 4, 8, device, **options)
    x, states = inputs_for(module, 1, 2)
    assert fk.explain(module, x, as_state(states), **call).backend not in ("triton-single", "torch-loop", "cudnn")
    results = []
    for each in module, twin(module):
        torch.manual_seed(1)
        results.append(flat(each(x, as_state(states), **call)))
    assert_close(*results, 1e-5)


@pytest.mark.gpu
def test_a_large_step_goes_to_cudnn_unless_it_needs_gradients():
    module = build("lstm", 16384, 128, "cuda", engine="auto")
    x, _ = inputs_for(module, 1, 64)
    assert fk.explain(module, x).backend == "cudnn"
    with torch.enable_grad():
        assert module(x)[0].grad_fn.name() == "FusedChainBackward"
