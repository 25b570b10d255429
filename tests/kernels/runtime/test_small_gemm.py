"""The GEMMs that share launches."""

import pytest
import torch

from fastrnn_kernels.runtime import launch, prepared, small_gemm
from tests.kernels.helpers import assert_as_accurate_as_torch, assert_right, build, inputs_for, run
from tests.kernels.stub_driver import GPUS, pretend


@pytest.fixture
def launches(monkeypatch):
    """How many GEMMs each launch has. They are taken on the CPU too, where the interpreter's fp32 is strict."""
    counts, launcher_run, takes = [], launch.Launcher.run, small_gemm.takes

    def counted(launcher, args, *rest):
        if launcher._function is small_gemm.small_gemms:
            counts.append(len(args[0][0]))
        launcher_run(launcher, args, *rest)

    monkeypatch.setattr(launch.Launcher, "run", counted)
    monkeypatch.setattr(
        small_gemm, "takes", lambda *args: takes(*args) if args[-1] >= 0 else takes(*args[:3], "tf32", 0)
    )
    return counts


def all_three(builder, linear, add):
    x, weight, d, y, dx, d_weight = builder.inputs
    linear.forward(builder, x, weight, y, builder.T, add)
    linear.input_gradient(builder, d, weight, dx, builder.T, add)
    linear.weight_gradient(builder, d, x, d_weight, builder.T, in_pieces=False)
    return []


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("N", "K", "padding", "offset", "add"), [(96, 144, 16, 0, False), (133, 65, 3, 0, True), (16, 1, 0, 1, False)]
)
def test_each_gemm_is_exact_and_stays_within_its_matrices(N, K, padding, offset, add, dtype, device, monkeypatch):
    """The sums are small whole numbers. Around each matrix are NaNs, and the programs take several tiles each."""
    monkeypatch.setattr(small_gemm, "PROGRAMS", 4)
    linear = small_gemm.SmallLinear(N, K, K + padding, N + padding, dtype)
    for M in 1, 32, 131:
        shapes = (M, K, padding), (N, K, 0), (M, N, padding), (M, N, padding), (M, K, 0), (N, K, 0)
        wholes, matrices = [], []
        for rows, columns, more in shapes:
            wholes.append(torch.full(((rows + 1) * (columns + more) + offset,), torch.nan, dtype=dtype, device=device))
            matrices.append(wholes[-1][offset:].view(rows + 1, -1)[:rows, :columns].random_(-1, 2))
        x, weight, d, y, dx, _ = (matrix.double() for matrix in matrices)
        prepared.run(all_three, (linear, add), [whole[offset:] for whole in wholes], M)
        for result, exact in zip(matrices[3:], (x @ weight.T + add * y, d @ weight + add * dx, d.T @ x), strict=True):
            assert torch.equal(result.double(), exact)
        assert [int(whole.isfinite().sum()) for whole in wholes] == [matrix.numel() for matrix in matrices]


def test_a_layer_s_gradients_share_one_launch_until_it_has_many_rows(device, launches, monkeypatch):
    monkeypatch.setattr(small_gemm, "MAX_ROWS", 12)
    module = build("lstm", 5, 16, device, "fp16")
    for T, expected in (4, [1, 3]), (5, []):
        launches.clear()
        assert_as_accurate_as_torch(module, "fp16", *inputs_for(module, T, 3))
        assert launches == expected


@pytest.mark.parametrize(("name", "options"), [("gru", {"bidirectional": True}), ("lstm", {"proj_size": 3})])
def test_stacked_layers_with_padded_rows_are_right(name, options, device, launches):
    module = build(name, 5, 7, device, "tf32" if device == "cuda" else "fp32", num_layers=2, **options)
    assert_right(module, *inputs_for(module, 3, 2), tolerance=3e-3 if device == "cuda" else 2e-5)
    assert max(launches) >= 3


def test_a_gemm_waits_for_the_one_whose_result_it_reads_or_adds_to(device, launches):
    def build_pass(builder):
        (x, weight), linear = builder.inputs, small_gemm.SmallLinear(4, 4, 4, 4, torch.float16)
        once, twice = (builder.empty((builder.T, 4), torch.float16) for _ in range(2))
        for rows, out, add in (x, once, False), (once, twice, False), (x, once, True):
            linear.forward(builder, rows, weight, out, builder.T, add)
        return [once, twice]

    once, twice = prepared.run(build_pass, (), [torch.ones(4, 4, device=device).half()] * 2, 4)
    assert (once == 8).all() and (twice == 16).all() and launches == [1, 1, 1]


@pytest.mark.gpu
def test_tf32_factors_are_rounded_to_nearest():
    almost_two = torch.full((16, 16), 2 - 2.0**-12, device="cuda")
    outs = [torch.empty_like(almost_two) for _ in range(3)]
    linear = small_gemm.SmallLinear(16, 16, 16, 16, torch.float32)
    prepared.run(all_three, (linear, False), [almost_two] * 3 + outs, 16)
    assert all((out == 64).all() for out in outs)


@pytest.mark.usefixtures("uninterpreted")
@pytest.mark.parametrize(
    "gpu", ["RTX 3090", *(pytest.param(name, marks=pytest.mark.slow) for name in ("H100", "B200"))]
)
def test_layers_of_other_sizes_share_the_compiled_kernels(gpu, launches, monkeypatch):
    driver = pretend(GPUS[gpu], "tf32", monkeypatch)
    for I, T in (16, 2), (48, 16):
        module = build("indrnn", I, 16, "cpu")
        run(module, *inputs_for(module, T, 1))
    hashes = [each.metadata.hash for each in driver.launches if each.metadata.name == "small_gemms"]
    assert launches == [1, 2] * 2 and hashes[:2] == hashes[2:]
