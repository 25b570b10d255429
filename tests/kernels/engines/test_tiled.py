"""Each of the tiled engine's tilings against fp64, and the scaling of its TF32 operands."""

import pytest
import torch

from fastrnn_kernels.engines.tiled.engine import Tiled, Tiling
from tests.kernels.helpers import (
    assert_as_accurate_as_torch,
    assert_each_number_has_tf32_precision,
    build,
    error,
    inputs_for,
    output_and_gradient,
    run,
)

pytestmark = pytest.mark.gpu


@pytest.fixture
def force_tiling(force_engine, unless_it_fits, monkeypatch):
    def force(tiling, team):
        def chosen(engine, problem, gpu, backward, candidates=Tiled.candidates):
            for S, time in candidates(engine, problem, gpu, backward):
                own = Tiling(S.shape.BB, S.shape.BH, S.config.programs_per_multiprocessor)
                if own == tiling and (S.shape.team == team or not backward):
                    yield S, time

        monkeypatch.setattr(Tiled, "candidates", chosen)
        force_engine("tiled", otherwise=unless_it_fits)

    return force


@pytest.mark.parametrize(
    ("tiling", "team", "name", "precision", "B", "H"),
    [
        (Tiling(64, 16), 4, "lstm", "bf16", 131, 1100),  # in waves, and a team has spare members
        (Tiling(64, 16), 2, "ln_gru", "tf32", 65, 77),
        (Tiling(64, 32), 2, "gru", "fp16", 65, 650),
        (Tiling(128, 16), 4, "lstm", "tf32", 129, 2040),  # half of the weights are streamed
        (Tiling(128, 16), 4, "gru", "tf32", 129, 8),  # only one member has anything to multiply
        (Tiling(128, 32), 2, "lstm", "fp16", 600, 1001),
        (Tiling(128, 32), 1, "tanh", "tf32", 3, 19),  # one program for all of H
        (Tiling(128, 64), 1, "tanh", "tf32", 200, 330),
        (Tiling(64, 16, 2), 4, "ln_lstm", "bf16", 1500, 200),
        (Tiling(128, 32), 1, "lstm", "tf32", 3000, 392),
    ],
)
def test_each_tiling(tiling, team, name, precision, B, H, force_tiling, poisoned_memory):
    force_tiling(tiling, team)
    module = build(name, 24, H, "cuda", precision)
    loop_dtype = torch.float16 if precision == "tf32" else None
    assert_as_accurate_as_torch(module, precision, *inputs_for(module, 7, B), loop_dtype=loop_dtype)


def test_each_batch_row_keeps_the_range_of_tf32(force_engine):
    """A ReLU cell without biases scales with its input, so each row's operands are as large as that row's input."""
    force_engine("tiled")
    module = build("relu", 24, 200, "cuda", "tf32", bias=False)
    sizes = torch.logspace(-25, 25, 70, device="cuda")[:, None]
    x, dy = (torch.randn(5, 70, width, device="cuda") * sizes for width in (24, 200))
    x[:, 30, 0] = torch.nan
    y, dx = output_and_gradient(module, torch.float32, x, dy=dy)
    exact_y, exact_dx = output_and_gradient(module, torch.float64, x, dy=dy)
    assert y[:, 30].isnan().all()
    for row in set(range(70)) - {30}:
        assert error(y[:, row], exact_y[:, row]) < 2**-9
        assert error(dx[:, row], exact_dx[:, row]) < 0.2  # a pre-activation that rounds across zero gives a twentieth
    assert sorted(error(dx[:, row], exact_dx[:, row]) for row in range(30))[15] < 2**-9


def test_each_unit_keeps_the_range_of_tf32(force_engine):
    """The units' values span eight decades, so each program has scales of its own. All weigh the same in a sum."""
    force_engine("tiled")
    module = build("relu", 24, 200, "cuda", "tf32", bias=False)
    units = torch.logspace(0, -8, 200, device="cuda")
    module.weight_ih_l0.data.abs_().mul_(units[:, None])  # so that no pre-activation can round across zero
    module.weight_hh_l0.data.uniform_(0.005, 0.01).mul_(units[:, None] / units)
    x, dy = torch.rand(5, 70, 24, device="cuda"), (1 + torch.rand(5, 70, 200, device="cuda")) / units
    assert_each_number_has_tf32_precision(module, x, dy=dy)


@pytest.mark.parametrize("name", ["gru", "ln_gru"])  # only without a norm do the warps drift apart
def test_a_thousand_repeats_give_identical_bits(name, force_tiling):
    force_tiling(Tiling(128, 16), 2)
    module = build(name, 24, 77, "cuda", "tf32")
    args = inputs_for(module, 7, 2000)
    first, differences = run(module, *args), torch.zeros((), dtype=torch.int64, device="cuda")
    for _ in range(1000):
        differences += sum((tensor != first[name]).sum() for name, tensor in run(module, *args).items())
    assert differences.item() == 0
