"""The plans of a real GPU under the interpreter, where the programs really wait for each other."""

import pytest
import torch

import fastrnn_kernels as fk
from fastrnn_kernels._compat.triton import INTERPRETED
from fastrnn_kernels.device import matmul, sync
from fastrnn_kernels.engines import streamed
from fastrnn_kernels.gpu import Gpu
from fastrnn_kernels.planning import planner
from tests.kernels.engines.awkward_cells import AWKWARD, WITHOUT_RESETS
from tests.kernels.engines.scheduler import run_programs_in_turn
from tests.kernels.helpers import assert_right, build, inputs_for
from tests.kernels.scan_helpers import assert_is_the_loop, build_case, ragged

pytestmark = pytest.mark.skipif(not INTERPRETED, reason="needs TRITON_INTERPRET=1")
slow = pytest.mark.slow


@pytest.fixture
def multiprocessors():
    return 3


@pytest.fixture(autouse=True)
def small_gpu(multiprocessors, monkeypatch, quicker_interpreter, poisoned_memory):
    run_programs_in_turn(monkeypatch)
    gpu = Gpu(capability=80, multiprocessors=multiprocessors, shared_bytes=160 * 1024, l2_bytes=40 * 2**20)
    monkeypatch.setattr(planner, "gpu_for", lambda device: gpu)


@pytest.mark.parametrize(
    ("engine", "name", "B", "H"),
    [
        ("streamed", "lstm", 5, 40),
        ("streamed", "ln_lstm", 3, 35),
        pytest.param("streamed", "gru", 40, 70, marks=slow),  # two waves
        ("streamed", "relu", 2, 70),
        ("streamed", "ln_gru", 5, 90),
        ("stepwise", "lstm", 2, 40),
        pytest.param("stepwise", "ln_lstm_output", 2, 19, marks=slow),
    ],
)
def test_programs_that_wait_for_each_other(engine, name, B, H, force_engine):
    force_engine(engine)
    module = build(name, 4, H, "cpu", zoneout=0.25)
    x, states = inputs_for(module, 3, B)
    call = {"lengths": torch.arange(B) % 2 + 2, "resets": torch.rand(3, B) < 0.2}
    assert_right(module, x, states, **call)


@pytest.mark.parametrize(("multiprocessors", "together"), [(6, True), (3, False)])
@pytest.mark.parametrize("name", ["lstm", pytest.param("ln_gru", marks=slow)])
def test_two_directions_share_a_launch_if_there_is_room(name, together, force_engine, monkeypatch):
    monkeypatch.setattr(streamed.Streamed, "max_directions", 2)  # the engines that do share have no interpreter
    force_engine("streamed")
    module = build(name, 4, 35 if together else 83, "cpu", zoneout=0.25, bidirectional=True)
    x, states = inputs_for(module, 3, 3)
    assert ("both directions at once" in fk.explain(module, x).reason) == together
    assert_right(module, x, states, lengths=torch.tensor([3, 1, 2]))


def test_two_directions_step_by_step(force_engine):
    force_engine("stepwise")
    module = build("lstm", 4, 19, "cpu", bidirectional=True)
    assert_right(module, *inputs_for(module, 3, 2), lengths=torch.tensor([2, 3]))


@pytest.mark.parametrize("engine", ["streamed", "stepwise"])
def test_inference_in_reverse_with_two_slots_for_h(engine, force_engine):
    force_engine(engine)
    module, theirs = build("gru", 4, 40, "cpu", bidirectional=True), torch.nn.GRU(4, 40, bidirectional=True)
    theirs.load_state_dict(module.state_dict())
    x = torch.randn(4, 2, 4)
    with torch.no_grad():
        torch.testing.assert_close(module(x), theirs(x))


@pytest.mark.parametrize("multiprocessors", [6])
@pytest.mark.parametrize(
    ("engine", "name", "H"),
    [
        ("streamed", "heads_with_norms", 70),
        ("streamed", "bottleneck", 70),
        ("stepwise", "heads_with_norms", 10),
        ("stepwise", "reset_first_gru", 10),
        pytest.param("streamed", "cornn", 70, marks=slow),
        pytest.param("streamed", "nas", 20, marks=slow),
        pytest.param("stepwise", "bottleneck", 40, marks=slow),
        pytest.param("stepwise", "slstm", 20, marks=slow),
    ],
)
def test_programs_that_wait_for_each_other_in_any_cell(engine, name, H, force_engine):
    force_engine(engine)
    options = ragged(3, 3, "cpu") | ({"resets": None} if name in WITHOUT_RESETS else {})
    assert_is_the_loop(*build_case(AWKWARD[name], T=3, B=3, H=H, dtype=torch.float32), reverse=True, **options)


@pytest.mark.parametrize(("waiter", "wrong"), [(streamed, "y"), (matmul, "d_x")], ids=["forward", "backward"])
def test_the_results_are_wrong_without_a_product_s_wait(waiter, wrong, monkeypatch, force_engine):
    force_engine("streamed")
    monkeypatch.setattr(waiter, "wait", lambda *args: None)
    module = build("lstm", 4, 24, "cpu")
    with pytest.raises(AssertionError, match=f"^{wrong}: off by"):
        assert_right(module, *inputs_for(module, 2, 2))


def test_the_results_are_wrong_without_a_norm_s_wait(monkeypatch, force_engine):
    force_engine("streamed")
    wait_for = sync._wait_for
    monkeypatch.setattr(sync, "_wait_for", lambda counter, count, S: hasattr(S, "cell") or wait_for(counter, count, S))
    module = build("ln_lstm_bare", 4, 24, "cpu")
    with pytest.raises(AssertionError, match=r"^y: off by"):
        assert_right(module, *inputs_for(module, 2, 2))
