"""The planner's rules, for GPUs that need not be present."""

import itertools
import math
from dataclasses import replace

import pytest
import torch

from fastrnn_kernels import gpu as gpus
from fastrnn_kernels.engines.gluon.slicing import row_slices
from fastrnn_kernels.gpu import Gpu
from fastrnn_kernels.planning import planner
from fastrnn_kernels.sizes import KB, MB
from fastrnn_kernels.spec import Shape
from tests.kernels.helpers import assert_right, build, inputs_for, problem_of, run_python
from tests.kernels.stub_driver import GPUS

pytestmark = pytest.mark.usefixtures("uninterpreted")
CUDA = torch.device("cuda", 0)


@pytest.mark.parametrize("gpu", [*GPUS.values(), Gpu(90, 14, 227 * KB, 5 * MB), Gpu(86, 20, 99 * KB, 2 * MB)])
def test_programs_that_wait_are_all_resident_and_few_kernels_cover_every_batch(gpu):
    batches = [B for B in range(1, 300) if B <= 32 or B % 8 in (0, 1)]  # the larger ones fill a group, or start one
    for H, directions in itertools.product([1, 17, 72, 256, 650, 1150, 4096], [1, 2]):
        problem = problem_of("lstm", H, "bf16", directions)
        plans = [planner.plan_for(problem, 100, B, gpu) for B in [*batches, 1000, 10**6]]
        for spec, rows, bidirectional in (launch for plan in plans for launch in (plan.forward, plan.backward)):
            assert 1 <= rows <= 65535
            places = gpu.room(spec.config.cluster) * spec.config.programs_per_multiprocessor
            assert not spec.config.needs_sync or spec.shape.programs * rows * (1 + bidirectional) <= places
        assert len({plan.forward.spec for plan in plans}) <= 12


@pytest.mark.parametrize("name", GPUS)
@pytest.mark.parametrize("precision", ["fp32", "tf32", "bf16"])
def test_every_gpu_gets_the_gluon_engine_and_only_hopper_gets_wgmma(name, precision):
    small, large = (planner.plan_for(problem_of("lstm", 544, precision), 100, B, GPUS[name]) for B in (8, 112))
    assert small.backend == ("triton-hopper" if name == "H100" else "triton-gluon")
    assert getattr(large.forward.spec.config, "uses_wgmma", False) == (name == "H100" and precision != "fp32")


@pytest.mark.parametrize(
    ("name", "precision", "B", "H", "backend"),
    [
        ("lstm", "fp16", 1, 512, "triton-cluster"),
        ("gru", "tf32", 32, 256, "triton-cluster"),
        ("lstm", "fp16", 1, 544, "triton-hopper"),  # 17 programs
        ("lstm", "fp16", 256, 256, "triton-hopper"),  # it would take 32 clusters, and 30 fit
        ("lstm", "tf32", 64, 128, "triton-hopper"),  # no exchange
        ("lstm", "fp32", 1, 256, "triton-hopper"),
        ("ln_lstm", "fp16", 1, 256, "triton-hopper"),
    ],
)
def test_a_group_gets_a_cluster_where_all_fit_at_once(name, precision, B, H, backend):
    assert planner.plan_for(problem_of(name, H, precision), 100, B, GPUS["H100"]).backend == backend


@pytest.mark.parametrize(("H", "is_split"), [(544, False), (1024, True), (1150, True)])
def test_the_warps_split_the_sum_over_a_wide_operand(H, is_split):
    plan = planner.plan_for(problem_of("lstm", H, "fp16"), 100, 20, GPUS["H100"])
    assert plan.forward.spec.products[0].slices.is_split == is_split


@pytest.mark.parametrize(("most_results", "senders"), [(1000, 10), (300, 32), (0, 32)])
def test_programs_without_results_send_nothing_only_if_another_product_waits_for_them(most_results, senders):
    problem = problem_of("lstm", 1000, "fp16")
    shape, product = Shape.of(problem, 8, 32, 8, team=2), replace(problem.cell.products[0], N=280)
    assert row_slices(shape, product, 0, 1, True, most_results).senders == senders


@pytest.mark.parametrize("H", [72, 136])
def test_a_narrow_cell_s_backward_pass_is_not_streamed(H):
    assert planner.plan_for(problem_of("ln_lstm", H, "fp32"), 100, 3200, GPUS["H100"]).backend == "triton-hopper"


def test_inference_is_planned_by_the_forward_pass_alone():
    plans = [
        planner.plan_for(problem_of("gru", H, "tf32"), 100, B, GPUS["H100"])
        for H in (192, 256, 400)
        for B in (256, 1024, 4096)
    ]
    mixed = [plan for plan in plans if plan.forward.spec.engine is not plan.backward.spec.engine]
    assert mixed
    for plan in mixed:
        assert plan.untrained.forward == plan.forward and plan.untrained.engine is plan.forward.spec.engine


@pytest.mark.parametrize("precision", ["tf32", "fp16"])
@pytest.mark.parametrize(("B", "H"), [(128, 1024), (256, 1024), (128, 2048), (2048, 640)])
def test_large_batches_and_wide_layers_get_the_tiled_engine(B, H, precision):
    plan = planner.plan_for(problem_of("lstm", H, precision), 100, B, GPUS["H100"])
    assert plan.backend == "triton-tiled" and not plan.loses_to_cudnn


@pytest.mark.parametrize("gpu", GPUS.values())
def test_every_engine_bids_a_time_and_the_least_wins(gpu):
    for name, H, B in itertools.product(["lstm", "ln_indrnn"], [64, 1024, 2048], [1, 128, 4096]):
        problem = problem_of(name, H, "fp16")
        bids = [bid for engine in planner.ENGINES if (bid := engine.plan(problem, B, gpu))]
        assert all(0 < bid.time(0) < bid.time(1) < math.inf for bid in bids)
        for T in 1, 10, 10_000:
            plan = planner.plan_for(problem, T, B, gpu)
            assert plan.time(T) <= min(bid.time(T) for bid in bids)
            assert plan.forward in [bid.forward for bid in bids] and plan.backward in [bid.backward for bid in bids]


@pytest.mark.parametrize(
    ("name", "T", "B", "backend"),
    [
        ("indrnn", 5000, 8, "triton-parallel"),
        ("indrnn", 50, 8, "triton-diagonal"),
        ("indrnn", 5000, 2048, "triton-diagonal"),  # the batch fills the GPU
        ("ln_indrnn", 5000, 8, "triton-parallel"),  # its norm is part of the projection
    ],
)
def test_only_a_long_and_narrow_recurrence_is_parallel_over_time(name, T, B, backend):
    assert planner.plan_for(problem_of(name, 256, "fp32"), T, B, GPUS["H100"]).backend == backend


def test_a_new_length_as_a_rule_gets_the_same_plan():
    sizes = itertools.product(["fp16", "tf32", "fp32"], [32, 256, 512, 1024], [1, 16, 64, 256])
    for precision, H, B in sizes:
        short, long = (planner.plan_for(problem_of("lstm", H, precision), T, B, GPUS["H100"]) for T in (4, 10_000))
        assert short is long


def test_nvidia_s_override_turns_tf32_off(monkeypatch):
    torch.backends.cudnn.rnn.fp32_precision = "tf32"
    assert planner.precision(torch.float32, True) == "tf32"
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    assert planner.precision(torch.float32, True) == "fp32"


@pytest.fixture
def h100(monkeypatch):
    monkeypatch.setattr(gpus, "describe", lambda device: GPUS["H100"])
    monkeypatch.setattr(gpus, "_context_multiprocessors", lambda device: 0)


@pytest.mark.parametrize(
    ("in_context", "reserved", "left"), [(0, "", 132), (32, "", 32), (0, "16", 116), (32, "8", 24)]
)
def test_a_plan_uses_only_the_multiprocessors_that_it_may(in_context, reserved, left, h100, monkeypatch):
    monkeypatch.setattr(gpus, "_context_multiprocessors", lambda device: in_context)
    monkeypatch.setenv("FASTRNN_RESERVED_SMS", reserved)
    forward = planner.plan_for(problem_of("lstm", 256, "fp16"), 100, 256, planner.gpu_for(CUDA)).forward
    assert bool(gpus.available(CUDA).clusters) == (left == 132)
    assert gpus.available(CUDA).multiprocessors == left
    programs = forward.spec.shape.programs * forward.grid_rows
    assert left / 2 < programs <= left * forward.spec.config.programs_per_multiprocessor


def test_programs_do_not_share_multiprocessors_while_some_are_reserved(h100, monkeypatch):
    """The GPU would spread them over the reserved ones first."""
    problem = problem_of("ln_gru", 256, "fp16")
    assert (
        planner.plan_for(problem, 100, 4096, planner.gpu_for(CUDA)).forward.spec.config.programs_per_multiprocessor == 2
    )
    monkeypatch.setenv("FASTRNN_RESERVED_SMS", "4")
    assert (
        planner.plan_for(problem, 100, 4096, planner.gpu_for(CUDA)).forward.spec.config.programs_per_multiprocessor == 1
    )


@pytest.mark.parametrize("reserved", ["-1", "many", "1.5", "132"])
def test_a_bad_number_of_reserved_multiprocessors_is_named(reserved, h100, monkeypatch):
    monkeypatch.setenv("FASTRNN_RESERVED_SMS", reserved)
    with pytest.raises(ValueError, match="FASTRNN_RESERVED_SMS must be a whole number from 0 to 131"):
        gpus.available(CUDA)


@pytest.mark.gpu
def test_a_green_context_gets_a_plan_that_fits_it():
    module = build("lstm", 16, 512, "cuda")
    x, states = inputs_for(module, 4, 64)
    context = torch.cuda.GreenContext.create(num_sms=32, device_id=0)
    stream = context.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        assert gpus.available(CUDA).multiprocessors == 32
        assert_right(module, x, states)
    torch.cuda.synchronize()
    assert gpus.available(CUDA) == gpus.describe(CUDA)


STRICT = """
import torch, fastrnn_kernels as fk
module, x = fk.LSTM(256, 256, engine="triton").cuda(), torch.randn(8, 32, 256, device="cuda")
y, module.engine = module(x)[0], "torch"
exact = module.double()(x.double())[0]
print(((y - exact).norm() / exact.norm()).item())
"""


@pytest.mark.gpu
def test_results_are_strict_under_nvidia_s_override():
    assert float(run_python(STRICT, NVIDIA_TF32_OVERRIDE="0").stdout) < 2e-6
