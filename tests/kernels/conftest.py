import dataclasses
import functools

import pytest
import torch

from fastrnn_kernels import gpu
from fastrnn_kernels._compat.triton import INTERPRETED
from fastrnn_kernels.engines.gluon.engine import Gluon
from fastrnn_kernels.nn import route
from fastrnn_kernels.planning import planner, scans
from fastrnn_kernels.runtime import prepared
from tests.kernels.stub_driver import GPUS


@pytest.fixture
def device():
    """Where the kernels run: on the CPU under Triton's interpreter, or else on a GPU."""
    if INTERPRETED:
        return "cpu"
    if not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU, or TRITON_INTERPRET=1")
    return "cuda"


@pytest.fixture(autouse=True)
def quicker_interpreter(monkeypatch):
    """The interpreter spends 40% of its time patching Triton's language at each call. Once a launch is enough.

    A third of the rest goes into tests for integer overflow, whose results it drops outside its debug mode.
    """
    if not INTERPRETED:
        return
    from triton.runtime import interpreter

    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, {}

    def patch_once(function):
        if function.__module__ not in patched:
            patched[function.__module__] = patch(function)
        return patched[function.__module__]

    def launch_afresh(*args, **kwargs):
        patched.clear()
        return launch(*args, **kwargs)

    builder = interpreter.interpreter_builder
    monkeypatch.setattr(builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False))
    monkeypatch.setattr(interpreter, "_patch_lang", patch_once)
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch_afresh)


@pytest.fixture
def uninterpreted():
    if INTERPRETED:
        pytest.skip("runs without TRITON_INTERPRET")


@pytest.fixture(autouse=True)
def strict_and_seeded():
    """Strict fp32, unless a test turns TF32 on."""
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    torch.manual_seed(0)
    yield
    torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32 = True, False


@pytest.fixture(autouse=True)
def without_prepared_passes():
    """A plan or a prepared pass would repeat what an earlier test had patched."""
    route._cached_obstacle.cache_clear()
    route._planned.cache_clear()
    prepared.prepare.cache_clear()


@pytest.fixture
def force_engine(monkeypatch):
    """The named engine then runs every layer, however slowly. The test fails if it cannot."""
    engines, contenders = planner.ENGINES, planner.contenders.__wrapped__

    def force(*names, otherwise=pytest.fail):
        names += ("hopper",) * ("gluon" in names)  # which is its name on sm_90

        named = [engine for engine in engines if engine.name in names]

        @functools.cache
        def forced(problem, B, gpu):
            if not any(engine.plan(problem, B, gpu) for engine in named):
                otherwise(f"{' or '.join(names)} cannot run this layer")
            return [plan._replace(loses_to_cudnn=False) for plan in contenders(problem, B, gpu)]

        monkeypatch.setattr(planner, "ENGINES", named)
        monkeypatch.setattr(planner, "contenders", forced)
        monkeypatch.setattr(scans.Bids, "of_cell", lambda bids, own: 0)  # or the rows engine could outbid it
        route._planned.cache_clear()

    return force


@pytest.fixture
def one_launch(force_engine):
    """For tests that watch cuBLAS, which the stepwise engine calls at each step."""
    force_engine("diagonal", "streamed")


@pytest.fixture(autouse=True)
def engine_of_the_run(request):
    """`pytest --engine NAME` forces it on every test that launches kernels, except those that force their own."""
    launches = "device" in request.fixturenames or request.node.get_closest_marker("gpu")
    if (name := request.config.getoption("engine")) and launches and "force_engine" not in request.fixturenames:
        request.getfixturevalue("force_engine")(name, otherwise=pytest.skip)


@pytest.fixture(autouse=True)
def gpu_of_the_run(request, monkeypatch):
    """With TRITON_OVERRIDE_ARCH=sm80, `pytest --plan-for GPU` runs an older card's plans and code on a newer one."""
    if name := request.config.getoption("plan_for"):
        monkeypatch.setattr(gpu, "describe", lambda device: GPUS[name])


@pytest.fixture
def unless_it_fits():
    """What to do if a forced plan does not exist. The tests' sizes are chosen so that an H100 has them all."""
    return pytest.fail if gpu.describe(torch.device("cuda", 0)).capability == 90 else pytest.skip


@pytest.fixture
def force_gluon_tiling(force_engine, unless_it_fits, monkeypatch):
    def force(is_wanted, forward_only=False, backward_only=False):
        def chosen(engine, problem, gpu, backward, candidates=Gluon.candidates):
            offered = candidates(engine, problem, gpu, backward)
            return ((S, time) for S, time in offered if is_wanted(S) or (forward_only if backward else backward_only))

        monkeypatch.setattr(Gluon, "candidates", chosen)
        force_engine("gluon", otherwise=unless_it_fits)

    return force


@pytest.fixture
def poisoned_memory():
    """torch then fills every new tensor with NaN."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)
