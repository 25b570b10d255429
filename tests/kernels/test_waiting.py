"""The plans of a real GPU under the interpreter, with a thread for each program, so that they truly wait."""

import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import fastrnn_kernels as fk
from fastrnn_kernels import planner
from fastrnn_kernels._triton import INTERPRETED
from fastrnn_kernels.engines import dot, exchange, persistent
from fastrnn_kernels.gpu import Gpu
from tests.kernels.helpers import assert_right, build, inputs_for

pytestmark = pytest.mark.skipif(not INTERPRETED, reason="needs TRITON_INTERPRET=1")


class AllPrograms:
    """Passes for a kernel's function with the interpreter, which would call it for one program after another."""

    def __init__(self, function, grid, local):
        self.function, self.grid, self.local = function, grid, local

    def __getattr__(self, name):
        return getattr(self.function, name)

    def __call__(self, **arguments):
        def program(index):
            self.local.index = index
            self.function(**arguments)

        if self.local.index == (0, 0, 0):
            indices = list(itertools.product(*map(range, self.grid)))
            with ThreadPoolExecutor(len(indices)) as pool:
                list(pool.map(program, indices))


@pytest.fixture(autouse=True)
def thread_safe_interpreter(monkeypatch, quicker_interpreter):
    """Its patching goes through a module's globals, to which its first rewrite of a function adds."""
    from triton.runtime import interpreter

    lock = threading.RLock()

    def locked(function):
        def call(*args):
            with lock:
                return function(*args)

        return call

    for owner, name in (interpreter, "_patch_lang"), (interpreter.InterpretedFunction, "rewrite"):
        monkeypatch.setattr(owner, name, locked(getattr(owner, name)))


@pytest.fixture
def multiprocessors():
    return 3


@pytest.fixture
def lateness():
    """Seconds, before each store."""
    return 0.02


@pytest.fixture(autouse=True)
def small_gpu(multiprocessors, lateness, monkeypatch, poisoned_memory):
    """A group's third tile is always late."""
    from triton.runtime import interpreter

    local, builder = threading.local(), interpreter.InterpreterBuilder
    atomic, store, launch = builder.create_atomic_rmw, builder.create_masked_store, interpreter.GridExecutor.__call__
    deadline = time.monotonic() + 300

    def yielding_atomic(*args):
        assert time.monotonic() < deadline, "a program waits for one that never arrives"
        time.sleep(0.005)
        return atomic(*args)

    def late_store(*args, **kwargs):
        time.sleep(lateness if local.index[0] == 2 else 0)
        return store(*args, **kwargs)

    def launch_together(executor, *args, **kwargs):
        executor.fn = AllPrograms(executor.fn, executor.grid, local)
        launch(executor, *args, **kwargs)

    index = property(lambda _: local.index, lambda _, value: setattr(local, "index", value))
    monkeypatch.setattr(builder, "grid_idx", index, raising=False)
    monkeypatch.setattr(builder, "create_atomic_rmw", yielding_atomic)
    monkeypatch.setattr(builder, "create_masked_store", late_store)
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch_together)
    gpu = Gpu(capability=80, multiprocessors=multiprocessors, shared_bytes=160 * 1024, l2_bytes=40 * 2**20)
    monkeypatch.setattr(planner, "plan", lambda recurrence, B, device: planner.plan_for(recurrence, B, gpu))


@pytest.mark.parametrize(
    ("engine", "name", "B", "H"),
    [
        ("persistent", "lstm", 5, 40),
        ("persistent", "ln_lstm", 3, 35),
        ("persistent", "gru", 40, 70),  # two waves
        ("persistent", "relu", 2, 70),
        ("streamed", "ln_gru", 5, 90),
        ("stepwise", "lstm", 2, 40),
        ("stepwise", "ln_lstm_output", 2, 19),
    ],
)
def test_programs_that_wait_for_each_other(engine, name, B, H, force_engine):
    force_engine(engine)
    module = build(name, 4, H, "cpu", zoneout=0.25)
    x, states = inputs_for(module, 3, B)
    call = {"lengths": torch.arange(B) % 2 + 2, "resets": torch.rand(3, B) < 0.2}
    assert fk.explain(module, x).backend == f"triton-{engine}"
    assert_right(module, x, states, **call)


@pytest.mark.parametrize(("multiprocessors", "together"), [(6, True), (3, False)])
@pytest.mark.parametrize("name", ["lstm", "ln_gru"])
def test_two_directions_share_a_launch_if_there_is_room(name, together, force_engine):
    force_engine("persistent")
    module = build(name, 4, 35 if together else 83, "cpu", zoneout=0.25, bidirectional=True)
    x, states = inputs_for(module, 3, 3)
    assert ("both directions at once" in fk.explain(module, x).reason) == together
    assert_right(module, x, states, lengths=torch.tensor([3, 1, 2]))


def test_two_directions_step_by_step(force_engine):
    force_engine("stepwise")
    module = build("lstm", 4, 19, "cpu", bidirectional=True)
    assert_right(module, *inputs_for(module, 3, 2), lengths=torch.tensor([2, 3]))


@pytest.mark.parametrize("engine", ["persistent", "stepwise"])
def test_inference_in_reverse_with_two_slots_for_h(engine, force_engine):
    force_engine(engine)
    module, theirs = build("gru", 4, 40, "cpu", bidirectional=True), torch.nn.GRU(4, 40, bidirectional=True)
    theirs.load_state_dict(module.state_dict())
    x = torch.randn(4, 2, 4)
    with torch.no_grad():
        torch.testing.assert_close(module(x), theirs(x))


@pytest.mark.parametrize(
    ("waiter", "name", "spoilt", "lateness"),  # backward, the others do much between sending and receiving
    [(persistent, "lstm", "y", 0.02), (dot, "lstm", "d_x", 0.15), (exchange, "ln_lstm_bare", "y", 0.02)],
    ids=["forward", "backward", "norm"],
)
def test_the_results_are_wrong_without_a_wait(waiter, name, spoilt, monkeypatch, force_engine):
    force_engine("persistent")
    monkeypatch.setattr(waiter, "wait", lambda *args: None)
    module = build(name, 4, 40, "cpu")
    with pytest.raises(AssertionError, match=f"^{spoilt}: off by"):
        assert_right(module, *inputs_for(module, 3, 2))
