"""The cells that people run, and all those of torchrecurrent, fuse as they are and give what their loops give."""

from itertools import product

import pytest
import torch

import fastrnn_kernels as fk
from fastrnn_kernels._compat.triton import INTERPRETED
from tests.kernels.cells import CELLS, TORCHRECURRENT
from tests.kernels.helpers import DTYPES
from tests.kernels.scan_helpers import (
    assert_as_accurate_as_the_loop,
    assert_is_the_loop,
    build_case,
    draw_arguments,
    ragged,
    under_autocast,
)

CASES = CELLS | TORCHRECURRENT
QUICK = ("slstm", "predictor", "lif_boxcar", "cfc_backbone", "mingru", "ppo")
assert len(TORCHRECURRENT) >= 41
WITH_HARDSIGMOID = ("SGUCell", "DSGUCell")  # whose slope of 1/6 torch rounds to fp32, even in fp64


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (INTERPRETED and name not in QUICK)) for name in CASES]
)
def test_a_cell_is_its_loop(name, fused):
    if fused["device"] == "cuda" and name not in QUICK:
        pytest.skip("the next test runs it on a GPU")
    arguments = build_case(CASES[name], T=3, B=3, **fused)
    tolerance = 1e-7 if name in WITH_HARDSIGMOID else 1e-11
    assert_is_the_loop(*arguments, tolerance=tolerance, reverse=True, **ragged(3, 3, fused["device"]))
    if not INTERPRETED or name in QUICK:
        assert_is_the_loop(*arguments, tolerance=tolerance)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "precision"), [*product(CASES, ["fp32", "bf16"]), *product(QUICK, ["tf32", "autocast"])]
)
def test_a_cell_is_about_as_accurate_as_its_loop(name, precision):
    scan, dtype = (
        (under_autocast(torch.bfloat16), torch.float32) if precision == "autocast" else (fk.scan, DTYPES[precision])
    )
    torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"
    sizes = T, B, _, _ = 12, 24, 72, 256
    cell, *_ = build_case(CASES[name], *sizes, "cuda", dtype)
    calls = [(*draw_arguments(CASES[name], *sizes, "cuda", dtype), {}) for _ in range(12)]
    if precision in ("fp32", "tf32"):
        calls = [(xs, state, {"reverse": True, **ragged(T, B, "cuda")}) for xs, state, _ in calls]
    assert_as_accurate_as_the_loop(cell, calls, "bf16" if precision == "autocast" else precision, scan)


@pytest.mark.gpu
def test_strict_fp32_has_no_bias_from_the_tensor_cores(force_engine):
    """A CTRNN does not damp that bias. With one sum over all 256 columns, it has five times its loop's error."""
    force_engine("streamed")
    test_a_cell_is_about_as_accurate_as_its_loop("ctrnn", "fp32")
