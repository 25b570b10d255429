"""Every module through the kernels, against fp64: large on a GPU, small under the interpreter."""

import itertools
import random
from functools import partial

import pytest
import torch

from tests.kernels.helpers import DTYPES, MODULES, assert_as_accurate_as_torch, assert_right, build, inputs_for

FACTORS = {
    "module": list(MODULES),
    "precision": list(DTYPES),
    "width": ["even", "awkward"],
    "layers": [1, 2],
    "flow": ["forward", "bidirectional", "resets"],
    "lengths": ["full", "lengths", "packed"],
    "zoneout": ["no_zoneout", "zoneout_training", "zoneout_eval"],
    "dropout": [0.0, 0.25],
    "bias": [True, False],
    "state": ["given", "zero"],
    "batch_first": [False, True],
}


def draw(generator):
    while True:
        case = {factor: generator.choice(values) for factor, values in FACTORS.items()}
        if (case["flow"], case["lengths"]) != ("resets", "packed"):
            return case


def pairs(case):
    return set(itertools.combinations(case.items(), 2))


def pairwise():
    """A few cases in which every value of every factor meets every value of every other."""
    generator = random.Random(0)
    pool = [(case, pairs(case)) for case in (draw(generator) for _ in range(1500))]
    uncovered = set().union(*(covered for _, covered in pool))
    while uncovered:
        case, covered = max(pool, key=lambda entry: len(entry[1] & uncovered))
        uncovered -= covered
        yield case


def prepare(case, T, B, I, H, device, **more):
    """The module, the arguments for `run`, and its keywords."""
    module = build(
        *(case["module"], I, H, device, case["precision"]),
        num_layers=case["layers"],
        bias=case["bias"],
        batch_first=case["batch_first"],
        bidirectional=case["flow"] == "bidirectional",
        dropout=case["dropout"] * (case["layers"] > 1),
        dropconnect=case["dropout"],
        zoneout=0.0 if case["zoneout"] == "no_zoneout" else 0.25,
        **more,
    ).train(case["zoneout"] != "zoneout_eval")
    x, states = inputs_for(module, T, B)
    call = {}
    if case["lengths"] != "full":
        call[case["lengths"]] = torch.randint(1, T + 1, (B,))
    if case["flow"] == "resets":
        call["resets"] = torch.rand(x.shape[:-1], device=device) < max(0.02, 1 / T)
    return module, (x, states if case["state"] == "given" else []), call


PAIRWISE = list(pairwise())


def first_quick(values, count):
    """Marks all but the first few values as slow."""
    return [pytest.param(value, marks=[pytest.mark.slow] * (index >= count)) for index, value in enumerate(values)]


def test_the_cases_cover_every_pair():
    possible = sum(len(a) * len(b) for a, b in itertools.combinations(FACTORS.values(), 2))
    assert len(set().union(*map(pairs, PAIRWISE))) == possible - 1  # a packed input takes no resets


@pytest.mark.parametrize("case", first_quick(PAIRWISE, 12), ids=lambda case: "-".join(map(str, case.values())))
def test_options_and_precisions_pairwise(case, device):
    even = case["width"] == "even"
    sizes = (250, 32, 128, 256 if even else 650) if device == "cuda" else (3, 5, 8, 32 if even else 19)
    if device == "cpu" and case["precision"] == "tf32":
        case = case | {"precision": "fp32"}
    module, args, call = prepare(case, *sizes, device)
    assert_as_accurate_as_torch(module, case["precision"], *args, **call)


@pytest.mark.parametrize("seed", first_quick(range(16), 4))
def test_a_random_cell_shape_and_options(seed, device):
    generator = random.Random(seed)
    case = draw(generator)
    if device == "cuda":
        sizes = [generator.randint(low, high) for low, high in [(5, 20), (1, 300), (1, 100), (8, 800)]]
        module, args, call = prepare(case, *sizes, device)
        assert_as_accurate_as_torch(module, case["precision"], *args, **call)
    else:
        sizes = [generator.randint(low, high) for low, high in [(1, 4), (1, 18), (1, 9), (4, 70)]]
        module, args, call = prepare(case | {"precision": "fp32"}, *sizes, device)
        assert_right(module, *args, **call)


@pytest.mark.parametrize("name", ["ln_lstm", "ln_gru"])
def test_a_short_sequence_at_gain_one(name, device):
    module = build(name, 8, 31, device, recurrent_gain=1)
    assert_right(module, *inputs_for(module, 4, 3))


@pytest.mark.gpu
@pytest.mark.parametrize("engine", ["gluon", "tiled", "streamed", "stepwise"])
@pytest.mark.parametrize(
    ("name", "precision", "B", "H"),
    [("lstm", "tf32", 64, 512), ("ln_lstm", "fp16", 37, 200), ("ln_gru", "bf16", 300, 72), ("tanh", "fp16", 9, 650)],
)
def test_each_engine_in_turn(engine, name, precision, B, H, force_engine, unless_it_fits):
    force_engine(engine, otherwise=unless_it_fits)
    case = {"module": name, "precision": precision, "layers": 1, "flow": "bidirectional", "lengths": "lengths"}
    case |= {"zoneout": "zoneout_training", "dropout": 0.0, "bias": True, "state": "given", "batch_first": False}
    module, args, call = prepare(case, 30, B, 24, H, "cuda")
    assert_as_accurate_as_torch(module, precision, *args, **call)
    with torch.no_grad():
        torch.manual_seed(1)
        inferred = module(args[0], **call)[0]
    torch.manual_seed(1)
    torch.testing.assert_close(inferred, module(args[0], **call)[0])


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "precision"), [("ln_lstm", "tf32"), ("gru", "fp16"), ("tanh", "bf16")])
@pytest.mark.parametrize(
    ("rows", "BB", "H"),
    [
        *[(None, BB, H) for BB, H in [(1, 37), (2, 128), (4, 64), (8, 100)]],  # one program for all of H
        *[(64, BB, H) for BB, H in [(1, 200), (2, 1100), (4, 650), (8, 1200)]],
        *[(128, BB, H) for BB, H in [(1, 650), (2, 131), (4, 768), (8, 1100), (16, 1150), (32, 250)]],
        (256, 8, 300),
    ],
)
def test_each_gluon_tiling(rows, BB, H, name, precision, force_gluon_tiling):
    """Two groups, the second one short."""
    if (name, rows) == ("tanh", 256):
        pytest.skip("only cells with gates have this tiling")
    force_gluon_tiling(partial(has_tiling, rows, BB))
    module = build(name, 24, H, "cuda", precision)
    x, states = inputs_for(module, 12, BB + 1)
    assert_as_accurate_as_torch(module, precision, x, states, loop_dtype=torch.float16 if precision == "tf32" else None)


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "precision", "H"), [("lstm", "fp16", 512), ("ln_gru", "bf16", 333)])
def test_the_gluon_tiling_that_only_the_forward_pass_has(name, precision, H, force_gluon_tiling):
    force_gluon_tiling(partial(has_tiling, 128, 32), forward_only=True)
    module = build(name, 24, H, "cuda", precision, bidirectional=True)
    assert_as_accurate_as_torch(module, precision, *inputs_for(module, 12, 33))


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "BB", "H"), [(None, 2, 50), (64, 8, 1000), (128, 1, 500), (256, 8, 200)])
def test_the_gluon_tilings_in_strict_fp32(rows, BB, H, force_gluon_tiling):
    force_gluon_tiling(partial(has_tiling, rows, BB))
    module = build("lstm", 24, H, "cuda")
    assert_as_accurate_as_torch(module, "fp32", *inputs_for(module, 12, BB + 1))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("rows", "BB", "H", "proj_size", "precision"),
    [
        (128, 16, 1024, 512, "tf32"),
        (128, 32, 250, 77, "fp16"),
        (256, 8, 300, 130, "bf16"),
        (128, 4, 1000, 500, "fp16"),
        (64, 8, 300, 100, "fp32"),
        (64, 1, 1100, 40, "tf32"),
        (128, 2, 700, 64, "fp32"),
        (128, 32, 250, 33, "tf32"),
    ],
)
def test_a_projection_with_too_few_rows_for_all_warps(rows, BB, H, proj_size, precision, force_gluon_tiling):
    force_gluon_tiling(partial(has_tiling, rows, BB))
    module = build("lstm", 24, H, "cuda", precision, proj_size=proj_size)
    x, states = inputs_for(module, 12, BB + 1)
    assert_as_accurate_as_torch(module, precision, x, states, loop_dtype=torch.float16 if precision == "tf32" else None)


def has_tiling(rows, BB, S):
    return S.shape.BB == BB and (S.products[0].slices.weight_rows == rows if rows else S.shape.tiles == 1)
