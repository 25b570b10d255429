"""What the planner picks for real GPUs compiles for them, and fits their shared and tensor memory. No GPU is needed."""

import re
from unittest import mock

import pytest
import torch

import fastrnn_kernels as fk
from fastrnn_kernels.planning import planner
from fastrnn_kernels.runtime import launch
from fastrnn_kernels.sizes import KB
from tests.kernels.engines import affine_cells
from tests.kernels.engines.awkward_cells import AWKWARD
from tests.kernels.helpers import DTYPES, as_state, build, inputs_for, run, run_python
from tests.kernels.scan_helpers import build_case, ragged, run_scan
from tests.kernels.stub_driver import GPUS, pretend

pytest.importorskip("triton")
pytestmark = pytest.mark.usefixtures("uninterpreted")

slow = pytest.mark.slow
TENSOR_MEMORY_COLUMNS = 512
MAX_SPILLED_BYTES = 2 * KB  # for each thread


def compile_for(gpu, name, precision, B, H, monkeypatch, bidirectional=False, **call):
    pretend(gpu, precision, monkeypatch)
    # This x is too wide for the loop to project. test_projecting.py compiles the loops that do.
    module = build(name, 264, H, "cpu", precision, zoneout=0.1 * bool(call), bidirectional=bidirectional)
    return compiled_by(lambda: run(module, *inputs_for(module, 1, B), **call), monkeypatch)


def compiled_by(call, monkeypatch):
    """Makes a real call. Returns its plan, and the compiled kernels of the forward and the backward loop."""
    plans, plan = [], planner.plan_for
    monkeypatch.setattr(planner, "plan_for", lambda *args: plans.append(plan(*args)) or plans[-1])
    call()
    kernels = {kernel.name: kernel for kernel in launch._kernels.values()}
    return plans[-1], [kernels["forward_loop"], kernels["backward_loop"]]


def assert_fits(plan, kernels, gpu):
    for backward, (kernel, planned) in enumerate(zip(kernels, (plan.forward, plan.backward), strict=True)):
        assert kernel.metadata.shared <= gpu.shared_bytes
        assert 4 * kernel.n_spills <= MAX_SPILLED_BYTES
        assert kernel.packed_metadata[1:] == (planned.spec.config.cluster, kernel.metadata.shared)
        if planned.spec.config.cluster > 1:
            assert "trap" in kernel.asm["ptx"]
            assert kernel.metadata.shared <= planned.spec.engine.shared_bytes(planned.spec, bool(backward))
        if planned.spec.config.needs_sync:
            assert "trap" in kernel.asm["ptx"] and kernel.metadata.launch_cooperative_grid
            assert kernel.metadata.shared <= planned.spec.engine.shared_bytes(planned.spec, bool(backward))
            # A program that waited for its neighbour's tensor memory would never reach the barrier.
            programs_per_sm = (gpu.shared_bytes + KB) // (kernel.metadata.shared + KB)
            assert programs_per_sm >= planned.spec.config.programs_per_multiprocessor
            assert programs_per_sm * (kernel.metadata.tmem_size or 0) <= TENSOR_MEMORY_COLUMNS


@pytest.mark.parametrize(
    ("gpu", "name", "precision", "B", "H", "engine"),
    [
        ("A100", "lstm", "fp16", 32, 512, "gluon"),
        pytest.param("A100", "ln_gru", "fp32", 64, 200, "gluon", marks=slow),
        pytest.param("RTX 3090", "gru", "tf32", 32, 650, "gluon", marks=slow),
        pytest.param("RTX 4090", "lstm", "bf16", 16, 768, "gluon", marks=slow),
        pytest.param("B200", "lstm", "bf16", 128, 512, "gluon", marks=slow),
        pytest.param("RTX 5090", "ln_lstm", "tf32", 64, 256, "gluon", marks=slow),
        pytest.param("H100", "lstm", "fp16", 64, 512, "hopper", marks=slow),
        pytest.param("H100", "lstm", "tf32", 16, 768, "hopper", marks=slow),
        pytest.param("H100", "ln_lstm", "bf16", 100, 650, "hopper", marks=slow),
        pytest.param("H100", "relu", "fp16", 128, 256, "hopper", marks=slow),
        ("H100", "ln_gru", "tf32", 3, 37, "hopper"),
        ("H100", "gru", "tf32", 3, 100, "hopper"),  # without an exchange
        pytest.param("H100", "tanh", "fp16", 2000, 100, "hopper", marks=slow),
        pytest.param("A100", "lstm", "tf32", 400, 64, "gluon", marks=slow),
        ("H100", "lstm", "fp16", 20, 1150, "hopper"),  # split, and in all the shared memory there is
        pytest.param("H100", "lstm", "tf32", 48, 1200, "hopper", marks=slow),
        pytest.param("H100", "lstm", "fp32", 64, 512, "hopper", marks=slow),
        pytest.param("H100", "lstm", "bf16", 64, 1024, "hopper", marks=slow),  # in teams
        ("H100", "gru", "tf32", 30, 200, "cluster"),
        pytest.param("H100", "lstm", "fp16", 1, 512, "cluster", marks=slow),
        pytest.param("H100", "lstm", "bf16", 1500, 192, "cluster", marks=slow),
        pytest.param("H100", "tanh", "tf32", 100, 700, "cluster", marks=slow),
        ("H100", "lstm", "tf32", 256, 1024, "tiled"),
        pytest.param("H100", "gru", "fp16", 4096, 256, "tiled", marks=slow),
        pytest.param("H100", "ln_lstm", "tf32", 500, 650, "tiled", marks=slow),
        pytest.param("A100", "lstm", "bf16", 1024, 512, "tiled", marks=slow),
        pytest.param("RTX 3090", "gru", "tf32", 2000, 200, "tiled", marks=slow),
        pytest.param("RTX 4090", "lstm", "fp16", 128, 1024, "tiled", marks=slow),
        pytest.param("B200", "lstm", "tf32", 512, 1024, "tiled", marks=slow),
        pytest.param("RTX 5090", "tanh", "bf16", 512, 2000, "tiled", marks=slow),
        pytest.param("A100", "ln_gru", "bf16", 64, 200, "streamed", marks=slow),
        pytest.param("B200", "lstm", "fp32", 16, 256, "streamed", marks=slow),
        pytest.param("B200", "gru", "fp32", 64, 350, "streamed", marks=slow),
        ("RTX 4090", "gru", "tf32", 32, 650, "streamed"),
        pytest.param("H100", "lstm", "fp32", 64, 512, "streamed", marks=slow),
        pytest.param("B200", "tanh", "tf32", 16, 2000, "streamed", marks=slow),
        pytest.param("H100", "ln_lstm_output", "fp16", 8, 2300, "stepwise", marks=slow),
        ("H100", "ln_indrnn", "bf16", 8, 650, "diagonal"),
    ],
)
def test_the_planned_kernels_compile_and_fit(gpu, name, precision, B, H, engine, monkeypatch, force_engine):
    force_engine(engine)
    masks = {"lengths": torch.ones(B, dtype=torch.int64), "resets": torch.ones(1, B, dtype=torch.bool)}
    plan, kernels = compile_for(GPUS[gpu], name, precision, B, H, monkeypatch, **(masks if "ln" in name else {}))
    assert_fits(plan, kernels, GPUS[gpu])


@pytest.mark.parametrize(
    ("gpu", "name", "precision", "B", "H"),
    [("H100", "ln_lstm", "bf16", 9, 200), pytest.param("A100", "gru", "tf32", 16, 256, marks=slow)],
)
def test_the_kernels_for_two_directions_at_once_compile_and_fit(gpu, name, precision, B, H, monkeypatch):
    lengths = torch.ones(B, dtype=torch.int64)
    plan, kernels = compile_for(GPUS[gpu], name, precision, B, H, monkeypatch, bidirectional=True, lengths=lengths)
    assert all("%ctaid.z" in kernel.asm["ptx"] for kernel in kernels)
    assert_fits(plan, kernels, GPUS[gpu])


@pytest.mark.parametrize(
    ("gpu", "name", "precision", "B", "H", "engine"),
    [
        pytest.param("H100", "heads_with_norms", "tf32", 16, 200, "hopper", marks=slow),
        pytest.param("H100", "heads_with_norms", "fp32", 37, 100, "streamed", marks=slow),
        pytest.param("H100", "projected_lstm", "bf16", 40, 1024, "hopper", marks=slow),
        pytest.param("H100", "projected_lstm", "fp16", 20, 1024, "hopper", marks=slow),
        pytest.param("RTX 4090", "projected_lstm", "fp32", 5, 300, "gluon", marks=slow),
        pytest.param("H100", "reset_first_gru", "tf32", 9, 200, "cluster", marks=slow),
        pytest.param("H100", "bottleneck", "fp16", 300, 200, "hopper", marks=slow),
        pytest.param("H100", "projected_lstm", "tf32", 300, 200, "tiled", marks=slow),
        pytest.param("H100", "cornn", "fp32", 32, 100, "streamed", marks=slow),
        pytest.param("A100", "reset_first_gru", "tf32", 32, 256, "streamed", marks=slow),
        pytest.param("RTX 4090", "reset_first_gru", "tf32", 32, 650, "streamed", marks=slow),
    ],
)
def test_the_kernels_of_a_user_s_cell_compile_and_fit(gpu, name, precision, B, H, engine, monkeypatch, force_engine):
    force_engine(engine)
    pretend(GPUS[gpu], precision, monkeypatch)
    arguments = build_case(AWKWARD[name], 1, B, 16, H, "cpu", DTYPES[precision])
    plan, kernels = compiled_by(lambda: run_scan(*arguments, **ragged(1, B, "cpu")), monkeypatch)
    assert_fits(plan, kernels, GPUS[gpu])


@slow
def test_32_batch_rows_of_a_wide_cell_with_two_products_compile_and_fit(monkeypatch, force_engine):
    force_engine("gluon")
    pretend(GPUS["H100"], "fp16", monkeypatch)
    arguments = build_case(AWKWARD["reset_first_gru"], 1, 320, 16, 392, "cpu", torch.float16)
    plan, kernels = compiled_by(lambda: run_scan(*arguments), monkeypatch)
    assert plan.forward.spec.shape.BB == 32
    assert_fits(plan, kernels, GPUS["H100"])


@slow
@pytest.mark.parametrize("gpu", GPUS)
def test_a_large_batch_with_norms_spills_little(gpu, monkeypatch):
    plan, kernels = compile_for(GPUS[gpu], "ln_lstm", "tf32", 2048, 256, monkeypatch)
    assert_fits(plan, kernels, GPUS[gpu])


@pytest.mark.parametrize(
    ("gpu", "step", "precision", "H"),
    [
        ("H100", affine_cells.bare, "fp32", 256),
        pytest.param("A100", affine_cells.min_gru, "bf16", 43, marks=slow),
        pytest.param("RTX 3090", affine_cells.saturating, "fp32", 1, marks=slow),
        pytest.param("RTX 4090", affine_cells.rotation, "fp32", 64, marks=slow),
        pytest.param("B200", affine_cells.three_in_a_ring, "fp16", 24, marks=slow),
        pytest.param("RTX 5090", affine_cells.moving_average, "fp32", 100, marks=slow),
    ],
)
def test_the_parallel_passes_compile_and_fit(gpu, step, precision, H, monkeypatch, force_engine):
    force_engine("parallel")
    pretend(GPUS[gpu], precision, monkeypatch)
    arguments = affine_cells.draw_arguments(step, 1, 3, H, "cpu", DTYPES[precision])
    run_scan(affine_cells.Cell(step, H).to(DTYPES[precision]), *arguments, **(ragged(1, 3, "cpu") if H % 2 else {}))
    kernels = [kernel for kernel in launch._kernels.values() if kernel.name == "parallel_pass"]
    assert len(kernels) == 1 + (step in affine_cells.AFFINE)
    for kernel in kernels:
        assert kernel.metadata.shared <= GPUS[gpu].shared_bytes and 4 * kernel.n_spills <= MAX_SPILLED_BYTES
        assert "st.relaxed.gpu" in kernel.asm["ptx"] and "trap" in kernel.asm["ptx"]


@pytest.mark.parametrize(("registers", "spilled", "is_limited"), [(32, 1000, True), (32, 0, False), (255, 100, False)])
def test_only_a_kernel_that_spills_with_few_registers_gets_a_limit(registers, spilled, is_limited, monkeypatch):
    driver = pretend(GPUS["A100"], "fp32", monkeypatch)
    driver.utils.load_binary = lambda name, *args: (None, name, registers, spilled, 1024)
    with torch.no_grad():
        build("indrnn", 4, 4, "cpu")(torch.zeros(2, 1, 4))
    (kernel,) = launch._kernels.values()
    assert (".maxnreg 255" in kernel.asm["ptx"]) == is_limited


def test_polled_words_are_written_by_relaxed_stores_and_awaited_by_whole_warps(monkeypatch):
    for kernel in compile_for(GPUS["A100"], "lstm", "fp16", 32, 512, monkeypatch)[1]:  # which an earlier test compiles
        ptx = kernel.asm["ptx"]
        assert "vote.sync.any.pred p, p, -1; @p bra.uni AGAIN" in ptx
        assert "ld.relaxed.gpu" in ptx and "st.relaxed.gpu" in ptx and "st.global.cg" not in ptx


def test_the_tiled_engine_s_warps_arrive_once_and_multiply_without_a_barrier(monkeypatch, force_engine):
    force_engine("tiled")
    plan, (forward, backward) = compile_for(GPUS["H100"], "gru", "fp16", 8448, 64, monkeypatch)
    assert plan.backward.spec.shape.warps == 8
    for kernel, arrivals in (forward, 2), (backward, 1):  # the forward loop also publishes before its first step
        ptx = kernel.asm["ptx"]
        assert ptx.count("red.release") == arrivals
        assert not re.search(r"bar(rier)?\.sync\s+0", ptx[ptx.index("ld.acquire") :])


@pytest.mark.parametrize(
    ("gpu", "name", "precision"), [("H100", "lstm", "tf32"), pytest.param("RTX 4090", "gru", "fp32", marks=slow)]
)
def test_the_single_step_compiles_and_fits(gpu, name, precision, monkeypatch):
    driver = pretend(GPUS[gpu], precision, monkeypatch)
    module = build(name, 512, 512, "cpu", precision)
    x, states = inputs_for(module, 1, 8)
    with torch.no_grad():
        assert fk.explain(module, x).backend == "triton-single"
        module(x, as_state(states))
    (only,) = driver.launches
    assert only.metadata.name == "single_step" and only.metadata.shared <= GPUS[gpu].shared_bytes


COMPILE_ONE = """
import pytest, torch, fastrnn_kernels as fk
from tests.kernels.stub_driver import GPUS, pretend
with pytest.MonkeyPatch.context() as patch:
    patch.setattr("fastrnn_kernels.notice.QUIET_SECONDS", 3600)
    driver = pretend(GPUS["H100"], "fp16", patch)
    fk.RNN(8, 16).half()(torch.ones(2, 1, 8).half())
print(len(driver.launches))
"""


@pytest.mark.slow
def test_a_process_that_compiles_a_gluon_kernel_is_quiet(tmp_path):
    finished = run_python(COMPILE_ONE, TRITON_CACHE_DIR=str(tmp_path))
    assert (finished.stdout.strip(), finished.stderr) == ("1", "")


@slow
def test_kernels_compile_without_llvm_s_slp_vectorizer(monkeypatch, tmp_path):
    """It has aborted the process on the code of a user's cell."""
    llvm = pytest.importorskip("triton._C.libtriton").llvm
    if "disable_slp_vectorizer" not in llvm.optimize_module.__doc__:
        pytest.skip("this Triton has no such switch")
    optimize = mock.Mock(wraps=llvm.optimize_module, __doc__=llvm.optimize_module.__doc__)
    monkeypatch.setattr(llvm, "optimize_module", optimize)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    pretend(GPUS["H100"], "fp16", monkeypatch)
    fk.scan(lambda x, h: (x + h).sin() * 0.37, torch.ones(2, 1, 8), torch.ones(1, 8), engine="triton")
    assert [call.kwargs["disable_slp_vectorizer"] for call in optimize.call_args_list] == [True]
