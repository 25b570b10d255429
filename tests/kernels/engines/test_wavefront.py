"""A stack of layers in one launch: when it is planned, that it compiles, and its results against fp64."""

import pytest
import torch

import fastrnn_kernels as fk
from fastrnn_kernels.engines.gluon.wavefront import plan_wavefront
from fastrnn_kernels.planning import planner
from tests.kernels.helpers import (
    assert_as_accurate_as_torch,
    assert_close,
    build,
    inputs_for,
    problem_of,
    run,
)
from tests.kernels.stub_driver import GPUS, pretend

pytestmark = pytest.mark.usefixtures("uninterpreted")


def wavefront_of(precision, B, H, layers, gpu="H100", directions=1):
    return plan_wavefront(planner.plan_for(problem_of("lstm", H, precision, directions), 100, B, GPUS[gpu]), B, layers)


@pytest.mark.parametrize("gpu", GPUS)
def test_the_feed_of_tf32_fits_in_any_card_s_shared_memory(gpu):
    assert wavefront_of("tf32", 16, 256, 3, gpu)


@pytest.mark.parametrize("gpu", GPUS)
@pytest.mark.parametrize(("B", "H", "layers"), [(1, 512, 2), (3, 384, 3), (16, 256, 4)])
def test_all_programs_of_all_layers_are_resident(gpu, B, H, layers):
    plan = wavefront_of("fp16", B, H, layers, gpu).plan
    for spec, rows, _ in plan.forward, plan.backward:
        assert rows * spec.shape.BB >= B and layers * rows * spec.shape.programs <= GPUS[gpu].room(spec.config.cluster)


@pytest.mark.parametrize(
    ("precision", "B", "H", "layers", "directions"),
    [
        ("fp16", 64, 512, 2, 1),  # one layer fills the GPU
        ("fp16", 1, 252, 2, 1),
        ("fp32", 1, 256, 2, 1),
        ("fp16", 1, 256, 2, 2),
        ("fp16", 1, 256, 9, 1),
    ],
)
def test_what_runs_layer_by_layer(precision, B, H, layers, directions):
    assert wavefront_of(precision, B, H, layers, directions=directions) is None


def test_a_wavefront_that_only_saves_launches_is_left_out_of_long_sequences():
    saves_launches, overlaps_steps = wavefront_of("fp16", 128, 64, 2), wavefront_of("fp16", 1, 512, 2)
    assert saves_launches.suits(32, True) and not saves_launches.suits(4096, True)
    assert overlaps_steps.suits(10**6, True)


def test_long_inference_goes_layer_by_layer_to_save_memory(monkeypatch):
    pretend(GPUS["H100"], "fp16", monkeypatch)
    module = build("lstm", 8, 256, "cpu", "fp16", num_layers=8)
    x = inputs_for(module, 10_000, 8)[0]
    assert "8 layers run at once" in fk.explain(module, x).reason
    with torch.no_grad():
        assert "at once" not in fk.explain(module, x).reason
        assert "8 layers run at once" in fk.explain(module, x[:1000]).reason


@pytest.mark.parametrize(
    ("gpu", "name", "precision"),
    [("H100", "lstm", "fp16"), pytest.param("RTX 4090", "gru", "tf32", marks=pytest.mark.slow)],
)
def test_each_pass_is_one_launch_that_compiles_and_fits(gpu, name, precision, monkeypatch):
    driver = pretend(GPUS[gpu], precision, monkeypatch)
    module = build(name, 16, 200, "cpu", precision, num_layers=3)
    x, states = inputs_for(module, 64, 3)
    assert "3 layers run at once" in fk.explain(module, x).reason
    assert "at once" not in fk.explain(module, x[:8]).reason
    run(module, x, states)
    loops = [launch for launch in driver.launches if launch.metadata.name.endswith("_loop")]
    assert [launch.grid[2] for launch in loops] == [3, 3]
    plan = plan_wavefront(planner.plan_for(problem_of(name, 200, precision), 100, 3, GPUS[gpu]), 3, 3).plan
    for backward, (launch, planned) in enumerate(zip(loops, (plan.forward, plan.backward), strict=True)):
        assert launch.metadata.launch_cooperative_grid
        assert launch.metadata.shared <= planned.spec.engine.shared_bytes(planned.spec, bool(backward))


def prepared(name, precision, T, B, H, **options):
    module = build(name, 24, H, "cuda", precision, **options)
    x, states = inputs_for(module, T, B)
    if "layers run at once" not in fk.explain(module, x).reason:
        (pytest.fail if torch.cuda.get_device_capability() == (9, 0) else pytest.skip)("no wavefront was planned")
    return module, x, states


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "precision", "T", "B", "H", "options"),
    [
        ("lstm", "fp16", 131, 3, 384, {"num_layers": 3}),
        ("lstm", "tf32", 300, 1, 512, {"num_layers": 2, "bias": False}),
        ("lstm", "bf16", 257, 5, 328, {"num_layers": 2, "proj_size": 136}),
        ("gru", "tf32", 129, 21, 200, {"num_layers": 4, "zoneout": 0.2}),
        ("tanh", "bf16", 130, 7, 264, {"num_layers": 8}),
    ],
)
def test_the_results_are_as_accurate_as_the_loop_s(name, precision, T, B, H, options, poisoned_memory):
    module, x, states = prepared(name, precision, T, B, H, **options)
    call = {"lengths": torch.randint(1, T + 1, (B,)), "resets": torch.rand(T, B, device="cuda") < 0.02} if B > 3 else {}
    loop_dtype = torch.float16 if precision == "tf32" else None
    assert_as_accurate_as_torch(module, precision, x, states, loop_dtype=loop_dtype, **call)
    assert_as_accurate_as_torch(module, precision, x, states, uses="h", loop_dtype=loop_dtype, **call)


@pytest.mark.gpu
def test_inference_and_a_misaligned_weight_change_nothing():
    module, x, states = prepared("lstm", "fp16", 131, 3, 384, num_layers=3)
    expected = run(module, x, states)
    weight = module.weight_ih_l1
    weight.data = torch.cat([weight.data.new_zeros(1), weight.data.flatten()])[1:].view_as(weight)
    assert_close(run(module, x, states), expected, 0)
    with torch.no_grad():
        torch.testing.assert_close(module(x, tuple(states))[0], expected["y"])


@pytest.mark.gpu
def test_a_thousand_repeats_give_identical_bits():
    args = prepared("lstm", "fp16", 131, 3, 384, num_layers=3)
    first, differences = run(*args), torch.zeros((), dtype=torch.int64, device="cuda")
    for _ in range(1000):
        differences += sum((tensor != first[name]).sum() for name, tensor in run(*args).items())
    assert differences.item() == 0
