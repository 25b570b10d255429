"""Inputs and uses that break recurrent kernels in practice."""

import contextlib
import copy
import gc
import io
import weakref
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize

from fastrnn_kernels import _compat
from fastrnn_kernels.runtime import gemm, small_gemm
from tests.kernels.helpers import (
    as_state,
    assert_as_accurate_as_torch,
    assert_close,
    assert_right,
    build,
    error,
    flat,
    inputs_for,
    run,
    twin,
)

T, B, I, H = 4, 3, 5, 80  # on a GPU, several programs share this H


@pytest.fixture
def lstm(device):
    return build("lstm", I, H, device)


@pytest.fixture
def gemms(one_launch, monkeypatch):
    """The list gets the first factor, the result and the sizes of each GEMM that runs."""
    calls, gemm_for = [], gemm._gemm_for

    def watched_gemm_for(*args):
        handle, multiply = gemm_for(*args)

        def watched(*args):
            calls.append(SimpleNamespace(a=args[1], out=args[7], sizes=args[9:12]))
            multiply(*args)

        return handle, watched

    monkeypatch.setattr(gemm, "_gemm_for", watched_gemm_for)
    monkeypatch.setattr(small_gemm, "MAX_ROWS", 0)
    return calls


@pytest.fixture(params=["fp32", "tf32"])
def precision(request, device):
    """On an H100 these take different engines."""
    if device == "cpu" and request.param == "tf32":
        pytest.skip("the interpreter has no TF32")
    return request.param


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("lstm", (1, 1, 1, 1)),
        ("gru", (1, 2, 1, 3)),
        ("tanh", (2, 1, 3, 17)),
        ("ln_lstm", (2, 17, 4, 31)),
        ("ln_gru", (2, 2, 3, 100)),
        ("ln_lstm_output", (2, 2, 3, 3)),
        ("indrnn", (2, 1, 3, 1)),
        ("ln_lstm_bare", (2, 1, 3, 650)),
    ],
)
def test_awkward_sizes(name, sizes, device, precision, poisoned_memory):
    if (name, sizes[3], precision) == ("ln_lstm_output", 3, "tf32"):
        pytest.skip("one draw says little here, so the next test takes many")
    module = build(name, *sizes[2:], device, precision)
    args = inputs_for(module, *sizes[:2])
    if precision == "fp32":
        assert_right(module, *args)
    else:  # cuBLAS need not use TF32 for products this small, so the bar is a loop in fp16, which has TF32's mantissa
        assert_as_accurate_as_torch(module, precision, *args, loop_dtype=torch.float16)


@pytest.mark.gpu
def test_a_norm_over_three_units_is_as_accurate_in_tf32_as_a_loop_in_fp16():
    """Such a norm magnifies a rounding by a factor that is itself random, so the bar is on the median of 40 draws."""
    errors = []
    for _ in range(40):
        module = build("ln_lstm_output", 3, 3, "cuda", "tf32")
        args = inputs_for(module, 2, 2)
        *results, exact = (
            run(each, *args) for each in [module, *(twin(module, dtype=d) for d in (torch.half, torch.double))]
        )
        errors.append([[error(result[name], exact[name]) for name in exact] for result in results])
    ours, loop = torch.tensor(errors).median(0).values
    assert (ours <= 2 * loop).all(), (ours, loop)


@pytest.mark.parametrize(("name", "I", "H"), [("lstm", 5, 8), ("gru", 8, 7), ("ln_lstm", 3, 19), ("ln_indrnn", 5, 11)])
def test_odd_sizes_are_padded_for_cublas(name, I, H, device, gemms, poisoned_memory, monkeypatch):
    for threshold in "ROWS", "WORK", "USES":
        monkeypatch.setattr(gemm, f"MIN_PADDED_{threshold}", 1)
    module = build(name, I, H, device, bidirectional=True)
    assert_right(module, *inputs_for(module, 3, 3))
    unaligned = {size for call in gemms for size in call.sizes if size * torch.float32.itemsize % 16}
    assert unaligned == {3 * 3}  # which is T * B


def test_strided_arguments_are_read_right_and_never_written(lstm):
    like = lstm.weight_ih_l0
    x = like.new_empty(B, 2 * T, I + 2).normal_()[:, ::2, 1:-1].transpose(0, 1).requires_grad_()
    h = like.new_empty(1, 1, H).normal_().expand(1, B, H).requires_grad_()
    c = like.new_empty(B * H + 1).normal_()[1:].view(1, B, H).requires_grad_()  # not aligned to 16 bytes
    incoming = [like.new_empty(H, T, B).normal_().permute(1, 2, 0), like.new_ones(()).expand(1, B, H), c.detach()]
    owned = [x, h, c, *incoming, *lstm.parameters()]
    before = [tensor.clone() for tensor in owned]
    ours, plain = (
        torch.autograd.grad(list(flat(module(x, (h, c))).values()), [x, h, c, *module.parameters()], incoming)
        for module in (lstm, twin(lstm))
    )
    torch.testing.assert_close(ours, plain)
    torch.testing.assert_close(owned, before, rtol=0, atol=0)


@pytest.mark.parametrize("uses", ["y", "h", "c"])
def test_only_one_output_is_used(uses, lstm):
    assert_right(lstm, *inputs_for(lstm, T, B), uses=uses)


@pytest.mark.parametrize(("frozen", "products"), [("", 4), ("weight_hh_l0", 3), ("_l0", 2), ("bias", 4)])
def test_frozen_weights_cost_no_products(frozen, products, lstm, gemms):
    for name, parameter in lstm.named_parameters():
        parameter.requires_grad_(not frozen or frozen not in name)
    assert_right(lstm, *inputs_for(lstm, T, B))
    assert len(gemms) == products


@pytest.mark.parametrize(
    ("trained", "products"), [("weight_hh_l2", 4), ("weight_hh_l1", 5), ("weight_hh_l0", 6), ("h0", 5), ("x", 6)]
)
def test_the_backward_pass_goes_down_as_far_as_a_gradient_is_needed(trained, products, device, gemms):
    module = build("gru", I, 16, device, num_layers=3).requires_grad_(False)
    x, (h0,) = inputs_for(module, 2, 2)
    gradients = []
    for each in module, twin(module):
        leaf = {"x": x, "h0": h0, **dict(each.named_parameters())}[trained].requires_grad_()
        gradients.append(torch.autograd.grad(each(x, h0)[0].sum(), leaf))
    torch.testing.assert_close(*gradients)
    assert len(gemms) == products


@pytest.mark.parametrize(("way", "functions"), [("plain", 1), ("frozen", 2), ("hooked", 3), ("dropout", 3)])
def test_layers_share_a_function_unless_that_would_save_more(way, functions, device):
    module = build("tanh", I, 16, device, num_layers=3, dropout=0.5 * (way == "dropout"))
    for name, parameter in module.named_parameters():
        parameter.requires_grad_(way != "frozen" or "_l0" not in name)
    with torch.autograd.graph.save_on_cpu() if way == "hooked" else contextlib.nullcontext():
        y, _ = module(inputs_for(module, 2, 1)[0])
    node, names = y.grad_fn, []
    while node is not None:
        names.append(node.name())
        node = node.next_functions[0][0]
    assert names.count("FusedChainBackward") == functions


def test_a_hook_may_give_back_saved_tensors_with_other_strides(lstm):
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.mT.contiguous().mT if t.dim() > 1 else t, lambda t: t):
        assert_right(lstm, *inputs_for(lstm, T, B))


def test_a_hook_sees_no_unwritten_padding(device, poisoned_memory):
    module, saved = build("ln_gru", I, 5, device), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        module(inputs_for(module, T, B)[0])
    assert sum(tensor.shape[-1] == 16 for tensor in saved) >= 3 and all(tensor.isfinite().all() for tensor in saved)


def test_backward_in_eval_mode_twice_and_after_the_output_was_changed_in_place(lstm):
    x, _ = inputs_for(lstm, T, B)
    modules = lstm.eval(), twin(lstm)
    for module in modules:
        loss = module(x)[0].relu_().sum()
        loss.backward(retain_graph=True)
        loss.backward()
        nn.utils.clip_grad_norm_(module.parameters(), 0.1)  # twice over, if two gradients shared memory
    torch.testing.assert_close(*([parameter.grad for parameter in module.parameters()] for module in modules))


def test_forward_derivatives_are_refused(lstm):
    x = inputs_for(lstm, T, B)[0].requires_grad_()
    with torch.autograd.forward_ad.dual_level(), torch.no_grad(), pytest.raises(NotImplementedError, match="jvp"):
        lstm(torch.autograd.forward_ad.make_dual(x, torch.ones_like(x)))


def test_function_transforms_take_the_reference_loop(lstm):
    x = inputs_for(lstm, T, B)[0].requires_grad_()
    auto = twin(lstm, "auto")
    per_sequence = torch.func.vmap(torch.func.grad(lambda one: auto(one)[0].sum()), in_dims=1, out_dims=1)(x)
    torch.testing.assert_close(per_sequence, torch.autograd.grad(lstm(x)[0].sum(), x)[0])
    with pytest.raises(RuntimeError, match=r"torch\.func"):
        torch.func.grad(lambda whole: lstm(whole)[0].sum())(x)


class Halved(nn.Module):
    def forward(self, weight):
        return weight / 2


@pytest.mark.parametrize("way", ["optimiser", "load", "data", "assign", "parametrize", "functional_call"])
def test_the_next_call_sees_changed_weights(way, lstm):
    x, _ = inputs_for(lstm, 2, B)
    expected, call = twin(lstm), lstm
    before = lstm(x)[0]
    expected.weight_hh_l0.data /= 2
    if way == "optimiser":
        lstm.weight_hh_l0.grad = lstm.weight_hh_l0.detach().clone()
        torch.optim.SGD(lstm.parameters(), 0.5).step()
    elif way == "load":
        lstm.load_state_dict(expected.state_dict())
    elif way == "data":
        lstm.weight_hh_l0.data = (lstm.weight_hh_l0.data / 2).T.contiguous().T
    elif way == "assign":
        lstm.weight_hh_l0 = expected.weight_hh_l0
    elif way == "parametrize":
        parametrize.register_parametrization(lstm, "weight_hh_l0", Halved())
    else:
        call = lambda x: torch.func.functional_call(lstm, expected.state_dict(), x)  # noqa: E731
    after = call(x)[0]
    torch.testing.assert_close(after, expected(x)[0])
    assert not torch.allclose(after, before)


@pytest.mark.parametrize("name", ["lstm", "ln_indrnn"])
def test_copies_pickles_and_moves(name, device):
    module = build(name, I, H, "cpu", zoneout=0.25).eval().to(device)
    x, _ = inputs_for(module, 2, B)
    saved = io.BytesIO()
    torch.save(module, saved)
    loaded = torch.load(io.BytesIO(saved.getvalue()), weights_only=False)
    expected = module(x)
    for other in copy.deepcopy(module), loaded, copy.deepcopy(module).double().float():
        torch.testing.assert_close(other(x), expected, rtol=0, atol=0)


def test_a_stray_parameter_is_named(lstm):
    lstm.weight_hh_l0.data = lstm.weight_hh_l0.data.half()
    with pytest.raises(RuntimeError, match=r"weight_hh_l0 is torch\.float16"):
        lstm(inputs_for(lstm, T, B)[0])
    lstm.weight_hh_l0.data = lstm.weight_hh_l0.data.float()[1:]
    with pytest.raises(RuntimeError, match=r"\[319, 80\] on .* should be .* \[320, 80\]"):
        lstm(inputs_for(lstm, T, B)[0])


@pytest.mark.parametrize("name", ["lstm", "gru"])
def test_huge_preactivations(name, device):
    module = build(name, I, H, device)
    module.bias_ih_l0.data[::2] = 1e4 * torch.randn_like(module.bias_ih_l0[::2]).sign()
    assert_right(module, *inputs_for(module, T, B))


def test_tiny_activations_keep_their_relative_accuracy(device):
    module = build("tanh", I, H, device, bias=False)
    assert_right(module, inputs_for(module, T, B)[0] * 1e-6, tolerance=2e-6)


@pytest.mark.parametrize("scale", [1e-12, 1e8])
def test_tiny_and_huge_gradients(scale, device, precision):
    module = build("lstm", I, H, device, precision)
    assert_right(module, *inputs_for(module, T, B), scale=scale, tolerance=2e-5 if precision == "fp32" else 4e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("H", [80, 400])
@pytest.mark.parametrize("weights", [1e-9, 1, 1e7])
@pytest.mark.parametrize(("precision", "tolerance"), [("tf32", 2e-3), ("fp32", 4e-6)])
def test_fp32_keeps_its_range_in_each_row(precision, tolerance, weights, H):
    """The Gluon engine multiplies in fp16, where nearly all of these numbers would be zero or infinite."""
    module = build("relu", I, H, "cuda", precision, bias=False)
    module.weight_hh_l0.data.abs_().mul_(weights)  # positive throughout, so no rounding crosses ReLU's corner
    rows = torch.tensor([1e-12, 1, 1e8], device="cuda")[:, None]
    x, h = torch.zeros(2, 3, I, device="cuda"), (rows * torch.rand(1, 3, H, device="cuda")).requires_grad_()

    def results(module, x, h):
        y = module(x, h)[0]
        return y, torch.autograd.grad(y[-1], h, h[0].detach())[0]

    exact = results(twin(module, dtype=torch.float64), x.double(), h.double())
    torch.testing.assert_close(results(module, x, h), exact, rtol=tolerance, atol=0, check_dtype=False)


@pytest.mark.parametrize(
    ("name", "precision"), [("lstm", "fp16"), ("relu", "tf32"), ("relu", "fp32"), ("ln_gru", "bf16")]
)
def test_nan_and_infinity_stay_in_their_row(name, precision, device):
    module = build(name, I, 300 if device == "cuda" else H, device, precision)
    x, states = inputs_for(module, T, 4)
    clean = run(module, x, states)
    x[1, 0, 0], x[1, 1, 0] = torch.nan, torch.inf
    states[0][0, 2].view(torch.int16).fill_(-1)  # the NaN that is the sentinel of an unwritten h
    spoilt = run(module, x, states)
    assert spoilt["y"][-1, 0].isnan().all() and spoilt["y"][-1, 2].isnan().all()
    for key in "y", "h", "d_x", "d_h0":
        assert torch.equal(spoilt[key][:, 3], clean[key][:, 3])


@pytest.mark.parametrize("name", ["lstm", pytest.param("ln_gru", marks=pytest.mark.slow)])
def test_each_sequence_equals_its_run_alone_whatever_the_padding_holds(name, device):
    module = build(name, I, H, device, num_layers=2, bidirectional=True)
    x, states = inputs_for(module, 3, B)
    lengths = torch.tensor([2, 0, 3])
    clean = run(module, x, states, lengths=lengths)
    x[2:, 0], x[:, 1] = torch.nan, torch.inf
    assert_close(run(module, x, states, lengths=lengths.to(device)), clean, 0)
    assert not clean["y"][2:, 0].any() and not clean["y"][:, 1].any()
    assert torch.equal(clean["h"][:, 1], states[0][:, 1])
    for row in 0, 2:
        alone = flat(twin(module)(x[: lengths[row], row], as_state([state[:, row] for state in states])))
        together = {key: clean[key][: len(value), row] for key, value in alone.items()}
        assert_close(together, alone, 1e-5)


def test_a_reset_starts_the_sequence_afresh(device):
    module = build("lstm", I, H, device, num_layers=2)
    x, states = inputs_for(module, T, 1)
    resets = torch.tensor([[False], [False], [True], [False]])
    y, last = module(x, as_state(states), resets=resets)
    fresh = twin(module)
    torch.testing.assert_close((y[2:], last), fresh(x[2:]))
    torch.testing.assert_close(y[:2], fresh(x[:2], as_state(states))[0])


def test_zoneout_draws_a_mask_for_each_step_from_the_seed(device):
    module = build("gru", I, H, device, zoneout=0.3)
    x, _ = inputs_for(module, 6, 8)
    ys = []
    for seed in 1, 1, 2:
        torch.manual_seed(seed)
        ys.append(module(x)[0])
    kept = ys[0][1:] == ys[0][:-1]
    assert torch.equal(ys[0], ys[1]) and not torch.equal(ys[0], ys[2])
    assert kept.float().mean().item() == pytest.approx(0.3, abs=0.04) and not torch.equal(kept[0], kept[1])


@pytest.mark.parametrize("rate", [0.5, 1.0])
def test_one_seed_gives_both_paths_the_same_masks(rate, device):
    module = build("gru", I, H, device, num_layers=2, batch_first=True, zoneout=rate, dropconnect=rate, dropout=rate)
    x, states = inputs_for(module, 3, B)
    assert_close(run(module, x, states), run(twin(module), x, states), 1e-5)


def test_repeats_are_identical_whatever_scratch_memory_held(device, precision, request):
    module = build("ln_lstm", I, H, device, precision)
    args = inputs_for(module, T, B)
    first = run(module, *args)
    run(module, *inputs_for(module, T, B))
    assert_close(run(module, *args), first, 0)
    request.getfixturevalue("poisoned_memory")
    assert_close(run(module, *args), first, 0)


def test_the_gradients_overwrite_the_saved_gates_unless_the_graph_is_retained(lstm, gemms):
    x = inputs_for(lstm, T, B)[0].requires_grad_()
    loss = lstm(x)[0].sum()
    assert torch.equal(*torch.autograd.grad(loss, x, retain_graph=True), *torch.autograd.grad(loss, x))
    wx, *d_wxs = gemms[0].out, *(call.a for call in gemms if call.sizes == (T * B, I, 4 * H))
    assert [d_wx.data_ptr() == wx.data_ptr() for d_wx in d_wxs] == [False, True]


def test_dropped_results_free_what_they_saved_and_inference_saves_nothing(lstm, monkeypatch):
    allocated, allocator = [], _compat.cuda.allocator

    def watched_allocator(*args, **kwargs):
        def allocate(*layout):
            tensor = allocator(*args, **kwargs)(*layout)
            allocated.append(weakref.ref(tensor.untyped_storage()))
            return tensor

        return allocate

    def alive():
        if x.is_cpu:
            gc.collect()  # the interpreter keeps a launch's arguments in a cycle
        return sum(storage() is not None for storage in allocated)

    monkeypatch.setattr(_compat.cuda, "allocator", watched_allocator)
    x, _ = inputs_for(lstm, 2, B)
    result = lstm(x)
    in_training = len(allocated)
    assert alive() > len(flat(result))
    del result
    assert alive() == 0
    with torch.inference_mode():
        result = lstm(x)
    assert len(allocated) - in_training < in_training and alive() == len(flat(result))
    assert result[0].grad_fn is None
