"""Every engine takes every cell: heads, stages, several widths and norms, with lengths, resets and direction."""

import pytest
import torch

import fastrnn_kernels as fk
from fastrnn_kernels.compiler.frontend import trees
from fastrnn_kernels.engines.tiled import engine as tiled
from tests.kernels.engines.awkward_cells import AWKWARD, WITHOUT_RESETS
from tests.kernels.helpers import DTYPES, EPSILONS, error
from tests.kernels.scan_helpers import assert_as_accurate_as_the_loop, build_case, draw_arguments, ragged

pytestmark = pytest.mark.gpu


def assert_accurate(name, precision, B, H):
    torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"
    sizes = 9, B, 24, H, "cuda", DTYPES[precision]
    cell, xs, state = build_case(AWKWARD[name], *sizes)
    options = ragged(9, B, "cuda") | {"reverse": True} | ({"resets": None} if name in WITHOUT_RESETS else {})
    calls = [(*draw_arguments(AWKWARD[name], *sizes), options) for _ in range(4)]
    assert_as_accurate_as_the_loop(cell, calls, precision)
    return cell, xs, state


@pytest.mark.parametrize("name", AWKWARD)
@pytest.mark.parametrize(
    ("engine", "precision", "B", "H"),
    [
        ("cluster", "tf32", 37, 200),
        ("gluon", "fp16", 250, 400),  # in waves
        ("tiled", "tf32", 70, 200),
        ("streamed", "tf32", 37, 200),
        ("stepwise", "bf16", 5, 200),
    ],
)
def test_each_engine_runs_each_cell(engine, precision, B, H, name, force_engine, unless_it_fits):
    force_engine(engine, otherwise=pytest.skip if engine == "cluster" else unless_it_fits)  # it takes no norm or heads
    cell, xs, state = assert_accurate(name, precision, B, H)
    with torch.no_grad():
        inferred = trees.leaves(fk.scan(cell, xs, state, engine="triton"))
    # The kernel that saves nothing may fuse other multiplications and additions, and so round differently.
    for ours, trained in zip(inferred, trees.leaves(fk.scan(cell, xs, state, engine="triton")), strict=True):
        assert error(ours, trained.double()) <= max(EPSILONS[precision], 1e-6)


@pytest.mark.parametrize("name", ["reset_first_gru", "projected_lstm", "cornn"])
def test_the_tiled_engine_s_warpgroups_take_turns_at_several_products(name, force_engine, monkeypatch):
    monkeypatch.setattr(tiled, "TILINGS", [tiled.Tiling(128, 16)])
    force_engine("tiled")
    assert_accurate(name, "fp16", 1500, 200)  # in waves


@pytest.mark.parametrize("name", ["slstm", "reset_first_gru", "projected_lstm", "heads_with_norms"])
@pytest.mark.parametrize(("BB", "warps", "H", "precision"), [(2, 4, 36, "tf32"), (16, 8, 500, "bf16")])
def test_the_smallest_and_the_widest_gluon_tiles(name, BB, warps, H, precision, force_gluon_tiling):
    force_gluon_tiling(lambda S: (S.shape.BB, S.shape.warps) == (BB, warps))
    assert_accurate(name, precision, BB + 1, H)
