"""The input's projection inside the forward loop: when it is planned, that it compiles, and its results."""

import pytest
import torch
from torch import nn

import fastrnn_kernels as fk
from fastrnn_kernels.planning import planner
from fastrnn_kernels.planning.projecting import with_projection
from tests.kernels.helpers import as_state, assert_as_accurate_as_torch, build, error, inputs_for, problem_of, twin
from tests.kernels.stub_driver import GPUS, pretend

pytestmark = pytest.mark.usefixtures("uninterpreted")

IN_THE_LOOP = "projects x itself"
CASES = [
    ("hopper", "lstm", "tf32", 250, 11, 250, {}),
    ("hopper", "gru", "bf16", 203, 37, 300, {"bidirectional": True}),
    ("hopper", "lstm", "fp16", 1501, 100, 192, {"num_layers": 2, "bias": False}),  # in waves
    ("hopper", "tanh", "tf32", 250, 72, 512, {}),
    ("tiled", "lstm", "fp16", 1604, 196, 392, {"bidirectional": True}),
    ("tiled", "gru", "tf32", 4000, 31, 250, {}),
    ("tiled", "lstm", "tf32", 4000, 250, 256, {}),  # the widest rows
    ("cluster", "lstm", "fp16", 1200, 180, 190, {"bidirectional": True}),
    ("cluster", "gru", "tf32", 235, 21, 250, {}),
]


def planned(name, precision, B, I, H, gpu="H100"):
    return with_projection(planner.plan_for(problem_of(name, H, precision), 100, B, GPUS[gpu]), I)


@pytest.mark.parametrize(
    ("name", "precision", "B", "I", "H", "gpu"),
    [
        ("lstm", "tf32", 256, 256, 256, "H100"),  # too wide
        ("lstm", "fp32", 256, 32, 256, "H100"),
        ("lstm", "fp16", 1000, 32, 128, "H100"),  # no exchange
        ("lstm", "fp16", 2, 32, 256, "H100"),
        ("lstm", "fp16", 1000, 33, 512, "H100"),  # the tiled engine cannot copy such rows
        ("lstm", "fp16", 130, 80, 1024, "H100"),  # a program has too few units
        ("ln_lstm", "fp16", 256, 32, 256, "H100"),
        ("lstm", "fp16", 256, 32, 256, "A100"),
        ("lstm", "fp16", 1000, 32, 512, "B200"),
    ],
)
def test_what_keeps_its_gemm(name, precision, B, I, H, gpu):
    assert planned(name, precision, B, I, H, gpu).forward.spec.projection is None


def test_two_batch_sizes_share_a_kernel():
    one, other = (planned("lstm", "fp16", B, 32, 256).forward.spec for B in (250, 251))
    assert one.projection and one is other


def test_each_layer_is_planned_for_its_own_input(monkeypatch):
    pretend(GPUS["H100"], "tf32", monkeypatch)
    module = build("lstm", 32, 256, "cpu", "tf32", num_layers=2)
    parts = fk.explain(module, inputs_for(module, 2, 256)[0]).parts
    assert [IN_THE_LOOP in part.reason for part in parts] == [True, False]


@pytest.mark.parametrize(
    ("engine", "name", "precision", "B", "I", "H", "options"),
    [CASES[0], *(pytest.param(*case, marks=pytest.mark.slow) for case in CASES[1:])],
)
def test_the_kernel_compiles_and_fits(engine, name, precision, B, I, H, options, force_engine, monkeypatch):
    force_engine(engine)
    driver = pretend(GPUS["H100"], precision, monkeypatch)
    module = build(name, I, H, "cpu", precision, **options)
    with torch.no_grad():
        module(inputs_for(module, 2, B)[0])
    problem = problem_of(name, H, precision, 1 + module.bidirectional)
    S = with_projection(planner.plan_for(problem, 2, B, GPUS["H100"]), I).forward.spec
    assert S.projection and driver.launches[0].metadata.shared <= S.engine.shared_bytes(S, False)


@pytest.fixture
def prepared(force_engine):
    def prepare(engine, name, precision, B, I, H, options):
        if torch.cuda.get_device_capability() != (9, 0):
            pytest.skip("it takes wgmma")
        force_engine(engine)
        module = build(name, I, H, "cuda", precision, **options)
        x, states = inputs_for(module, 9, B)
        assert IN_THE_LOOP in fk.explain(module, x).parts[0].reason
        return module, x, states

    return prepare


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_results_are_as_accurate_as_the_loop_s(case, prepared, poisoned_memory):
    (module, x, states), precision, B = prepared(*case), case[2], case[3]
    lengths = torch.randint(1, len(x) + 1, (B,))
    resets = None if module.bidirectional else torch.rand(len(x), B, device="cuda") < 0.1
    loop_dtype = torch.float16 if precision == "tf32" else None
    assert_as_accurate_as_torch(module, precision, x, states, loop_dtype=loop_dtype, lengths=lengths, resets=resets)
    one_step = {"lengths": lengths.clamp(max=1), "resets": None if resets is None else resets[:1]}
    assert_as_accurate_as_torch(module, precision, x[:1], states, loop_dtype=loop_dtype, **one_step)


@pytest.mark.gpu
@pytest.mark.parametrize("case", [CASES[0], CASES[5]], ids=str)
def test_tf32_keeps_features_of_any_scale(case, prepared):
    module, x, _ = prepared(*case)
    sizes = torch.logspace(-15, 15, module.input_size, device="cuda")
    module.weight_ih_l0.data /= sizes
    with torch.no_grad():
        y, exact = module(x * sizes)[0], twin(module, dtype=torch.float64)((x * sizes).double())[0]
    assert error(y, exact) < 2**-10


@pytest.mark.gpu
@pytest.mark.parametrize("case", [CASES[1], CASES[4]], ids=str)
def test_repeats_with_a_misaligned_x_give_identical_bits(case, prepared):
    module, x, states = prepared(*case)
    shifted = torch.cat([x.new_zeros(1), x.flatten()])[1:].view_as(x)
    with torch.no_grad():
        first = module(x, as_state(states))[0]
        assert not sum((module(shifted, as_state(states))[0] != first).sum() for _ in range(300))


@pytest.mark.gpu
def test_a_scan_of_a_cell(prepared):
    module, x, (h,) = prepared("hopper", "gru", "tf32", 250, 24, 256, {})
    cell = nn.GRUCell(24, 256, device="cuda")
    for name, parameter in cell.named_parameters():
        parameter.data = getattr(module, f"{name}_l0").data
    x.requires_grad_()
    y, exact = fk.scan(cell, x, h[0])[0], twin(module, dtype=torch.float64)(x.double(), h.double())[0]
    assert error(y, exact) < 2**-10
    assert error(*(torch.autograd.grad(each.square().sum(), x)[0] for each in (y, exact))) < 2**-9
