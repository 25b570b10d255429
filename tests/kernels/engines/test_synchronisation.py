"""The plans of a real GPU under the interpreter, with a thread for each program, so that the programs really wait.

Only one thread runs at a time, and it runs until it has to wait. So every run is the same, and each program gets as far
ahead of the others as the barriers allow, which is the order in which a missing barrier does the most harm.
"""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import fastrnn_kernels as fk
from fastrnn_kernels._compat.triton import INTERPRETED
from fastrnn_kernels.device import matmul, sync
from fastrnn_kernels.engines import streamed
from fastrnn_kernels.gpu import Gpu
from fastrnn_kernels.planning import planner
from tests.kernels.engines.awkward_cells import AWKWARD, WITHOUT_RESETS
from tests.kernels.helpers import assert_right, build, inputs_for
from tests.kernels.scan_helpers import assert_is_the_loop, build_case, ragged

pytestmark = pytest.mark.skipif(not INTERPRETED, reason="needs TRITON_INTERPRET=1")
slow = pytest.mark.slow


class Scheduler:
    """Stands in for a kernel's function, which the interpreter calls for one program after another."""

    MAX_POLLS = 100  # in a row, by all programs together, before they count as deadlocked

    def __init__(self, function, grid, builder):
        self.function, self.builder = function, builder
        self.queue = list(itertools.product(*map(range, grid)))
        self.changed, self.polls = threading.Condition(), 0

    def __getattr__(self, name):
        return getattr(self.function, name)

    def __call__(self, **arguments):
        def program(index):
            with self.changed:
                self._wait_for_turn(index)
                try:
                    self.function(**arguments)
                finally:
                    self.queue.remove(index)
                    self.changed.notify_all()

        if self.queue:
            with ThreadPoolExecutor(len(self.queue)) as pool:
                list(pool.map(program, list(self.queue)))

    def poll(self):
        """Lets all the other programs run first."""
        self.polls += 1
        assert self.polls < self.MAX_POLLS, "a program waits for one that never arrives"
        self.queue.append(self.queue.pop(0))
        self.changed.notify_all()
        self._wait_for_turn(self.queue[-1])

    def _wait_for_turn(self, index):
        self.changed.wait_for(lambda: self.queue[0] == index)
        self.builder.grid_idx = index


@pytest.fixture
def multiprocessors():
    return 3


@pytest.fixture(autouse=True)
def small_gpu(multiprocessors, monkeypatch, quicker_interpreter, poisoned_memory):
    from triton.runtime import interpreter

    builder, launch, running = interpreter.interpreter_builder, interpreter.GridExecutor.__call__, []
    atomic = builder.create_atomic_rmw

    def scheduled_atomic(operation, pointer, value, *args):
        if value.data.any():
            running[-1].polls = 0
        else:
            running[-1].poll()
        return atomic(operation, pointer, value, *args)

    def scheduled_launch(executor, *args, **kwargs):
        executor.fn = Scheduler(executor.fn, executor.grid, builder)
        running.append(executor.fn)
        launch(executor, *args, **kwargs)

    monkeypatch.setattr(builder, "create_atomic_rmw", scheduled_atomic)
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", scheduled_launch)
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
