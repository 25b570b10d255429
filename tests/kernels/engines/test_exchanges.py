"""The Gluon engines' ways to exchange, in a cluster, in a team or not at all, and the scales of their TF32 factors."""

import pytest
import torch

from fastrnn_kernels.engines.gluon.cluster import Cluster
from tests.kernels.helpers import (
    assert_as_accurate_as_torch,
    assert_each_number_has_tf32_precision,
    build,
    inputs_for,
    run,
)

pytestmark = pytest.mark.gpu
SCALING_ENGINES = [("cluster", 20, 400), ("gluon", 70, 650), ("tiled", 70, 200), ("split", 11, 700)]
SCALING_ENGINES += [("gluon", 70, 200), ("gluon", 1000, 200), ("gluon", 70, 100)]  # without an exchange


@pytest.fixture
def force_cluster(force_engine, unless_it_fits, monkeypatch):
    def force(BB, BH, warps):
        def chosen(engine, problem, gpu, backward, candidates=Cluster.candidates):
            offered = candidates(engine, problem, gpu, backward)
            return ((S, time) for S, time in offered if (S.shape.BB, S.shape.BH, S.shape.warps) == (BB, BH, warps))

        monkeypatch.setattr(Cluster, "candidates", chosen)
        force_engine("cluster", otherwise=unless_it_fits)

    return force


@pytest.fixture
def force_scaling(force_engine, force_gluon_tiling, unless_it_fits):
    def force(engine):
        if engine == "split":
            force_gluon_tiling(is_split, forward_only=True)
        else:
            force_engine(engine, otherwise=unless_it_fits)

    return force


def is_split(S):
    return S.products[0].slices.is_split


def assert_accurate(name, precision, T, B, H, **options):
    module = build(name, 24, H, "cuda", precision, **options)
    resets = None if module.bidirectional else torch.rand(T, B, device="cuda") < 0.05
    call = {"lengths": torch.randint(1, T + 1, (B,)), "resets": resets} if B > 2 else {}
    loop_dtype = torch.float16 if precision == "tf32" else None
    assert_as_accurate_as_torch(module, precision, *inputs_for(module, T, B), loop_dtype=loop_dtype, **call)


@pytest.mark.parametrize(
    ("tiling", "name", "precision", "B", "H", "options"),
    [
        ((1, 32, 4), "lstm", "tf32", 2, 250, {}),
        ((1, 32, 8), "lstm", "fp16", 9, 512, {}),  # 16 programs, in waves
        ((2, 32, 8), "gru", "bf16", 3, 333, {"bidirectional": True}),
        ((4, 32, 4), "lstm", "fp16", 7, 77, {}),
        ((4, 64, 8), "lstm", "tf32", 5, 300, {"proj_size": 130}),
        ((8, 32, 4), "gru", "tf32", 19, 200, {}),
        ((8, 64, 8), "lstm", "bf16", 300, 392, {}),  # some of the weights are in shared memory
        ((16, 64, 8), "lstm", "tf32", 700, 190, {"bidirectional": True}),
        ((2, 128, 4), "tanh", "fp16", 3, 250, {}),
        ((2, 256, 8), "tanh", "tf32", 5, 300, {}),
    ],
    ids=str,
)
def test_each_tiling_of_a_cluster(tiling, name, precision, B, H, options, force_cluster, poisoned_memory):
    force_cluster(*tiling)
    assert_accurate(name, precision, 9, B, H, **options)


@pytest.mark.parametrize(
    ("name", "precision", "B", "H", "options"),
    [
        ("lstm", "fp16", 70, 1024, {}),  # in waves
        ("gru", "fp16", 20, 1100, {}),  # the last program's mate has no units
        ("lstm", "bf16", 40, 1000, {"proj_size": 500}),
        ("lstm", "tf32", 40, 1000, {"proj_size": 500}),
        ("ln_gru", "tf32", 9, 450, {}),
    ],
)
def test_teams(name, precision, B, H, options, force_gluon_tiling, poisoned_memory):
    force_gluon_tiling(lambda S: S.shape.team > 1, backward_only=True)
    assert_accurate(name, precision, 9, B, H, **options)


@pytest.mark.parametrize(
    ("name", "precision", "B", "H", "options"),
    [
        ("lstm", "fp16", 30, 1150, {}),  # in waves
        ("gru", "tf32", 3, 901, {"bidirectional": True}),
        ("ln_lstm", "bf16", 9, 650, {}),
        ("tanh", "fp32", 1, 333, {}),
    ],
)
def test_a_split_sum(name, precision, B, H, options, force_gluon_tiling, poisoned_memory):
    force_gluon_tiling(is_split, forward_only=True)
    assert_accurate(name, precision, 9, B, H, **options)


@pytest.mark.parametrize(
    ("name", "precision", "BB", "H", "options"),
    [
        ("lstm", "tf32", 1, 128, {}),  # scaled
        ("gru", "tf32", 4, 77, {"bidirectional": True}),
        ("lstm", "tf32", 8, 100, {}),
        ("tanh", "tf32", 2, 200, {}),
        ("tanh", "fp16", 1, 256, {}),
        ("tanh", "bf16", 8, 131, {}),
        ("lstm", "tf32", 8, 50, {}),  # not scaled
        ("tanh", "tf32", 4, 100, {}),
        ("tanh", "fp32", 8, 128, {}),
        ("gru", "fp32", 1, 33, {}),
        ("lstm", "tf32", 2, 64, {"proj_size": 30}),
    ],
)
def test_one_program_for_all_units(name, precision, BB, H, options, force_gluon_tiling, poisoned_memory):
    force_gluon_tiling(lambda S: S.shape.tiles == 1 and S.shape.BB == BB)
    assert_accurate(name, precision, 9, 2 * BB + 1, H, **options)


@pytest.mark.parametrize(("name", "precision", "H"), [("lstm", "fp16", 60), ("tanh", "bf16", 100)])
def test_two_programs_on_a_multiprocessor(name, precision, H, force_gluon_tiling, poisoned_memory):
    force_gluon_tiling(lambda S: S.config.programs_per_multiprocessor == 2)
    assert_accurate(name, precision, 9, 2500, H)


@pytest.mark.parametrize(
    ("engine", "B", "H", "proj_size"),
    [("cluster", 21, 200, 0), ("gluon", 64, 1024, 0), ("gluon", 300, 128, 0), ("gluon", 20, 1024, 100)],
)
def test_repeats_beside_other_work_give_identical_bits(engine, B, H, proj_size, force_engine, unless_it_fits):
    force_engine(engine, otherwise=unless_it_fits)
    module = build("lstm", 24, H, "cuda", "tf32", proj_size=proj_size)
    args, traffic = inputs_for(module, 30, B), torch.zeros(1 << 24, device="cuda")
    first, differences = run(module, *args), torch.zeros((), dtype=torch.int64, device="cuda")
    for _ in range(200):
        with torch.cuda.stream(torch.cuda.Stream()):
            traffic.add_(1)
        differences += sum((tensor != first[name]).sum() for name, tensor in run(module, *args).items())
    assert differences.item() == 0


@pytest.mark.parametrize(("engine", "B", "H"), SCALING_ENGINES)
def test_tf32_keeps_rows_and_units_of_very_different_scales(engine, B, H, force_scaling):
    """A ReLU cell without biases scales with its input, and each of its units with that unit's weights."""
    force_scaling(engine)
    module = build("relu", 24, H, "cuda", "tf32", bias=False)
    units, rows = torch.logspace(0, -6, H, device="cuda"), torch.logspace(-20, 20, B, device="cuda")[:, None]
    module.weight_ih_l0.data.abs_().mul_(units[:, None])  # so that no pre-activation can round across zero
    module.weight_hh_l0.data.abs_().mul_(units[:, None] / units / H**0.5)
    x, dy = torch.rand(5, B, 24, device="cuda") * rows, torch.rand(5, B, H, device="cuda") * rows / units
    assert_each_number_has_tf32_precision(module, x, dy=dy)


@pytest.mark.parametrize(("engine", "B", "H"), SCALING_ENGINES)
def test_tf32_keeps_the_weights_of_each_output_however_small(engine, B, H, force_scaling):
    """A unit's value follows its row of R, and the gradient of its first state follows its column."""
    force_scaling(engine)
    module = build("relu", 24, H, "cuda", "tf32", bias=False)
    sizes = torch.logspace(0, -15, H, device="cuda")[torch.randperm(H)]
    module.weight_hh_l0.data.abs_().mul_(sizes[:, None] * sizes)
    x, h0 = torch.zeros(2, B, 24, device="cuda"), torch.rand(1, B, H, device="cuda")
    assert_each_number_has_tf32_precision(module, x, h0, dy=torch.ones(2, B, H, device="cuda"))
