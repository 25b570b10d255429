"""Our own GEMMs. Those on scaled fp16 factors must be as accurate as TF32 for every input."""

from unittest import mock

import pytest
import torch
from torch.nn import functional

from fastrnn_kernels._compat.triton import INTERPRETED
from fastrnn_kernels.executor import passes
from fastrnn_kernels.planning import planner
from fastrnn_kernels.runtime import direct, gemm, prepared, small_gemm
from fastrnn_kernels.runtime.hopper_gemm import choice, launches, scaled, scaling
from tests.kernels.helpers import assert_as_accurate_as_torch, assert_right, build, inputs_for
from tests.kernels.stub_driver import GPUS, pretend

KINDS = "forward", "input gradient"
SIZES = {"forward": (700, 200, 440), "input gradient": (700, 1000, 196), "weight gradient": (300, 9001, 196)}


def on_hopper(test):
    is_hopper = torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)
    return pytest.mark.gpu(pytest.mark.skipif(not is_hopper, reason="needs sm_90")(test))


def factors(kind):
    torch.manual_seed(0)
    P, R, Q = SIZES[kind]
    return torch.randn(P, R, device="cuda"), torch.randn(R, Q, device="cuda")


def product(kind, a, b):
    """a @ b, with the factors laid out as in that GEMM of a layer."""
    out = a.new_full((len(a), b.shape[1]), torch.nan)
    if kind == "forward":
        launches.scaled_result(a, b.T.contiguous(), out)
    else:
        launches.scaled_input_gradient(a, b, out)
    return out


def rounded_to_tf32(x):
    bits = x.view(torch.int32)
    nearest = ((bits + 0xFFF + (bits >> 13 & 1)) & -0x2000).view(torch.float32)
    return torch.where(x.isfinite(), nearest, x).double()


def assert_is_tf32(out, a, b):
    """Each element is near the exact one or TF32's, and no row or column has a larger error than in TF32.

    The reference sums in fp64, and a row that has one large term can be nearly exact by luck. So there is an allowance,
    of a fifth of TF32's usual error.
    """
    exact, tf32 = a.double() @ b.double(), (rounded_to_tf32(a) @ rounded_to_tf32(b)).float().double()
    distance = torch.minimum((out - tf32).abs(), (out - exact).abs())
    assert (distance <= 2**-11 * (a.double().abs() @ b.double().abs()) + 2**-148).all()
    allowance = 2**-14 * (a.double().square() @ b.double().square()).sqrt() + 2**-148
    for axis in 0, 1:
        error, own = ((each - exact).norm(dim=axis) for each in (out, tf32))
        assert (error / (own + allowance.norm(dim=axis))).max().item() <= 1


def spread(count, ratio, pattern):
    place = torch.arange(count, device="cuda")
    share = {
        "rising": place / (count - 1),
        "falling": 1 - place / (count - 1),
        "mixed": place % 2,
        "spike": place == 77,
    }
    return (ratio ** (share[pattern].double() - 0.5)).float()


@on_hopper
@pytest.mark.parametrize("ratio", [1e6, 1e12, 1e30])
@pytest.mark.parametrize("pattern", ["rising", "falling", "mixed", "spike"])
@pytest.mark.parametrize("kind", KINDS)
def test_any_scales_of_rows_columns_and_terms(kind, pattern, ratio):
    a, b = factors(kind)
    rows, terms, columns = (spread(count, ratio, pattern) for count in SIZES[kind])
    for left, right in [
        (a * rows[:, None], b),
        (a, b * columns),
        (a * rows[:, None], b * columns),
        (a * terms, b),
        (a, b * terms[:, None]),
        (a * terms, b / terms[:, None]),  # one factor's large terms meet the other's small ones
        (a * terms, b * (terms < 1)[:, None]),  # or its zeros
        (a * (terms < 1), b * terms[:, None]),
    ]:
        assert_is_tf32(product(kind, left, right), left, right)


@on_hopper
@pytest.mark.parametrize(("left", "right"), [(1e-36, 1e30), (1e30, 1e-36), (5e37, 1e-20), (1e-30, 1), (1e-39, 1e9)])
@pytest.mark.parametrize("kind", KINDS)
def test_the_ends_of_the_range(kind, left, right):
    a, b = factors(kind)
    assert_is_tf32(product(kind, a * left, b * right), a * left, b * right)


@on_hopper
@pytest.mark.parametrize("value", [torch.inf, -torch.inf, torch.nan])
@pytest.mark.parametrize("in_left", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_infinities_and_nans_reach_what_they_reach_in_tf32(kind, in_left, value):
    a, b = factors(kind)
    a[5, 150], b[150, 7], a[6, 150], b[150, 8] = 1e-20, 1e-20, 0, 0
    (a[70] if in_left else b[:, 70])[150] = value
    expected = (rounded_to_tf32(a) @ rounded_to_tf32(b)).float()
    torch.testing.assert_close(product(kind, a, b), expected, rtol=0, atol=0.01, equal_nan=True)


@on_hopper
@pytest.mark.parametrize("kind", KINDS)
def test_usual_inputs_need_no_second_pass(kind, monkeypatch):
    launch = direct.launch
    monkeypatch.setattr(direct, "launch", lambda f, *args, **options: f is scaling.redo or launch(f, *args, **options))
    a, b = factors(kind)
    rows, terms, columns = (torch.arange(count, device="cuda") for count in SIZES[kind])
    for left, right in [
        (a, b),
        (a.relu(), b.relu()),
        (a * (rows % 3 > 0)[:, None], b * (columns % 5 > 0)),  # padded sequences and dead features
        (a * 0.85 ** rows[:, None], b),  # gradients that vanish over time
        (a * 0.99**terms, b),
        (a * 0.99 ** terms.flip(0), b),
        (a * torch.sigmoid(10 * a.flip(0)), b),  # saturated gates
    ]:
        out = product(kind, left, right)
        assert_is_tf32(out, left, right)
        assert torch.equal(out, product(kind, left, right))


@on_hopper
@pytest.mark.parametrize(("M", "N", "K"), [(1, 192, 192), (64, 132, 193), (129, 260, 516), (200, 8500, 300)])
def test_scaled_gemms_have_every_term_once(M, N, K):
    rows, weight = (torch.randint(-3, 4, shape, device="cuda").float() for shape in ((M, K), (N, K)))
    result = torch.full((M, N + 4), 9.0, device="cuda")
    K -= K % 4
    launches.scaled_result(rows[:, :K].contiguous(), weight[:, :K].contiguous(), result[:, :N])
    assert torch.equal(result, functional.pad(rows[:, :K] @ weight[:, :K].T, (0, 4), value=9))


@on_hopper
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("M", "N", "widths"), [(1, 8, [8]), (4099, 264, [40, 136]), (70001, 776, [200, 192])])
def test_narrow_gradients_have_every_term_once(M, N, widths, dtype):
    d, *rows = (torch.randint(-3, 4, (M, width + 8), device="cuda").to(dtype)[:, :width] for width in (N, *widths))
    outs = [d.new_full((N, width), torch.nan) for width in widths]
    launches.narrow_weight_gradients(d, *rows, *outs)
    for out, own in zip(outs, rows, strict=True):
        assert torch.equal(out, (d.double().T @ own.double()).to(dtype))


@on_hopper
def test_narrow_gradients_round_to_nearest():
    a, b = factors("weight gradient")
    out = a.new_empty(len(a), b.shape[1])
    launches.narrow_weight_gradients(a.T.contiguous(), b, out)
    assert_is_tf32(out, a, b)


@on_hopper
@pytest.mark.parametrize(
    ("name", "precision", "I", "H", "options", "expected"),
    [
        ("lstm", "tf32", 196, 64, {"bidirectional": True}, {"multiply", "weight_gradients"}),
        ("lstm", "fp16", 120, 128, {}, {"weight_gradients"}),
        ("gru", "tf32", 196, 516, {}, {"multiply", "weight_gradients"}),
    ],
)
def test_a_layer(name, precision, I, H, options, expected, monkeypatch):
    for threshold in "WORK", "SCALED_WORK", "SCALED_WIDTH", "ROWS", "NARROW_BYTES":
        monkeypatch.setattr(choice, f"MIN_{threshold}", 1)
    monkeypatch.setattr(direct, "launch", launch := mock.Mock(wraps=direct.launch))
    module = build(name, I, H, "cuda", precision, **options)
    x, states = inputs_for(module, 29, 19)
    unaligned = x.new_empty(x.numel() + 1)[1:].view_as(x).copy_(x)
    assert_as_accurate_as_torch(module, precision, unaligned, states)
    assert {call.args[0].__name__ for call in launch.call_args_list} & {"multiply", "weight_gradients"} == expected


@on_hopper
def test_a_pair_of_gradients_that_is_left_to_cublas_takes_no_more_memory(monkeypatch):
    module = build("lstm", 512, 512, "cuda", "tf32")
    x = inputs_for(module, 100, 64)[0]

    def peak():
        prepared.prepare.cache_clear()
        for _ in range(2):
            torch.cuda.reset_peak_memory_stats()
            torch.autograd.grad(module(x)[0].sum(), list(module.parameters()))
        return torch.cuda.memory_stats()["requested_bytes.all.peak"]

    as_a_pair = peak()
    monkeypatch.setattr(passes, "partner_of", lambda *args: None)
    assert as_a_pair <= peak()


@pytest.fixture
def at_any_size(monkeypatch):
    monkeypatch.setattr(choice, "is_available", lambda device: True)
    monkeypatch.setattr(launches, "_multiprocessors", lambda tensor: 3)
    for threshold in "WORK", "SCALED_WORK", "SCALED_WIDTH", "ROWS", "NARROW_BYTES":
        monkeypatch.setattr(choice, f"MIN_{threshold}", 1)
    monkeypatch.setattr(small_gemm, "MAX_ROWS", 0)
    monkeypatch.setattr(choice, "MIN_NARROW_FILL", 0)
    monkeypatch.setattr(choice, "MAX_NARROW_RESULTS", 39)
    monkeypatch.setattr(choice, "MAX_NARROW_WEIGHT", 0)


@pytest.mark.skipif(not INTERPRETED, reason="the interpreter cannot run the main kernels, so this stands in for them")
@pytest.mark.parametrize(
    ("name", "H", "expected"),
    [
        ("lstm", 8, [2]),
        pytest.param("gru", 8, [1, 1], marks=pytest.mark.slow),
        pytest.param("lstm", 11, [], marks=pytest.mark.slow),
    ],
)
def test_a_layer_in_which_no_tile_is_proven(name, H, expected, at_any_size, monkeypatch):
    """`expected` has the number of weights in each narrow GEMM."""
    launch, counts = direct.launch, []

    def prove_nothing(function, programs, args, *constants, **options):
        args[2].zero_() if function is scaled.multiply else launch(function, programs, args, *constants, **options)

    def narrow_in_torch(d, *matrices):
        counts.append(len(matrices) // 2)
        for rows, out in zip(matrices, matrices[counts[-1] :], strict=False):
            out.copy_(d.T @ rows)

    monkeypatch.setattr(direct, "launch", prove_nothing)
    monkeypatch.setattr(launches, "narrow_weight_gradients", narrow_in_torch)
    monkeypatch.setattr(launches, "_described", lambda matrix, *block: matrix)
    monkeypatch.setattr(planner, "precision", lambda *args: "tf32")
    module = build(name, 12, H, "cpu")
    assert_right(module, *inputs_for(module, 2, 2))
    assert counts == expected


def test_a_narrow_pair_with_too_few_rows_is_left_to_cublas(at_any_size, device, monkeypatch):
    monkeypatch.setattr(choice, "MIN_ROWS", 5)
    monkeypatch.setattr(choice, "MAX_NARROW_WEIGHT", 1024)
    monkeypatch.setattr(gemm, "_or_new", late := mock.Mock(wraps=gemm._or_new))
    module = build("lstm", 16, 8, device, "fp16")
    assert_as_accurate_as_torch(module, "fp16", *inputs_for(module, 2, 2))
    assert [call.args[0] for call in late.call_args_list] == [None]


@pytest.mark.slow
@pytest.mark.parametrize(("N", "K"), [(32, 256), (256, 256)], ids=["narrow", "scaled"])
def test_the_kernels_compile_ahead_and_fit(N, K, at_any_size, uninterpreted, monkeypatch):
    import triton

    dtype, precision = torch.float32, "tf32"
    driver = pretend(GPUS["H100"], precision, monkeypatch)
    monkeypatch.setattr(direct, "_kernels", {})
    builder = prepared.PassBuilder([True, True], -1, False)
    out = builder.empty((N, K), dtype)
    linear = gemm.Linear(builder, N, K, N, dtype, precision, B=8)
    if N < K:
        linear.weight_gradient(builder, *builder.inputs, out, builder.rows(8), in_pieces=False)
    else:
        out = builder.empty((builder.T, 8, K), dtype)
        linear.input_gradient(builder, *builder.inputs, out, builder.rows(8), add=False)
    for warm_up in builder.warm_ups:
        warm_up()
    assert not driver.launches
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **details: pytest.fail("it compiles again"))
    builder.finish([out])([torch.zeros(99, 8, width, dtype=dtype) for width in (N, K)], 99)
    assert driver.launches
    for kernel in direct._kernels.values():
        assert kernel.metadata.shared <= GPUS["H100"].shared_bytes and 4 * kernel.n_spills <= 256
