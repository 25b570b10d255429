"""What the planner picks for real GPUs compiles for them, within their shared memory. No GPU is needed."""

import itertools
import sys

import pytest
import torch

import fastrnn_kernels as fk
from fastrnn_kernels import planner, replay, tilings
from fastrnn_kernels.cells import CELLS
from fastrnn_kernels.engines import compiled
from fastrnn_kernels.engines.spec import Recurrence
from fastrnn_kernels.gpu import Gpu
from tests.kernels.helpers import as_state, build, inputs_for, run

triton = pytest.importorskip("triton")
pytestmark = pytest.mark.usefixtures("uninterpreted")

RUN = triton.runtime.JITFunction.run
KB = 1024
GPUS = {
    "A100": Gpu(80, 108, 163 * KB, 40 * KB**2),
    "RTX 4090": Gpu(89, 128, 99 * KB, 72 * KB**2),
    "H100": Gpu(90, 132, 227 * KB, 50 * KB**2),
    "B200": Gpu(100, 148, 227 * KB, 126 * KB**2),
}


class AbsentDriver:
    """As much of a driver as compiling takes."""

    def __init__(self, capability):
        self.capability = capability

    def get_current_device(self):
        return f"sm_{self.capability}"

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return triton.backends.compiler.GPUTarget("cuda", self.capability, 32)


def pretend(gpu, precision, launch, monkeypatch):
    """Calls on CPU tensors are then planned for this GPU, and end in `launch` rather than in Triton's own."""
    monkeypatch.setattr(triton.runtime.driver, "_active", AbsentDriver(gpu.capability))
    monkeypatch.setattr(triton.runtime.JITFunction, "run", launch)
    monkeypatch.setattr("fastrnn_kernels.engines.compiled._kernels", {})
    monkeypatch.setattr("fastrnn_kernels.nn.route._obstacle", lambda *args: "")
    monkeypatch.setattr(planner, "precision", lambda *args: precision)
    monkeypatch.setattr(planner, "plan", lambda recurrence, B, device: planner.plan_for(recurrence, B, gpu))


def compile_for(gpu, name, precision, B, H, monkeypatch, bidirectional=False, **call):
    """Goes through a real call, and compiles each kernel instead of launching it."""
    kernels = {}

    def compile_only(function, *args, grid, warmup, **options):
        kernels[function.__name__] = RUN(function, *args, grid=grid, warmup=True, **options), args[-1], grid

    pretend(gpu, precision, compile_only, monkeypatch)
    module = build(name, 16, H, "cpu", precision, zoneout=0.1 * bool(call), bidirectional=bidirectional)
    x, states = inputs_for(module, 1, B)
    run(module, x, states, **call)
    assert kernels.pop("sum_rows")[0].asm["cubin"]
    return fk.explain(module, x).backend, kernels


@pytest.mark.parametrize(
    ("gpu", "name", "precision", "B", "H", "engine"),
    [
        ("A100", "lstm", "tf32", 32, 512, "persistent"),
        ("A100", "ln_gru", "bf16", 64, 200, "persistent"),
        ("RTX 4090", "lstm", "fp16", 64, 512, "persistent"),
        ("RTX 4090", "gru", "tf32", 32, 650, "streamed"),
        ("H100", "lstm", "fp16", 64, 512, "hopper"),
        ("H100", "lstm", "tf32", 16, 768, "hopper"),
        ("H100", "ln_lstm", "bf16", 100, 650, "hopper"),
        ("H100", "relu", "fp16", 128, 256, "hopper"),
        ("H100", "ln_gru", "tf32", 3, 37, "hopper"),
        ("H100", "lstm", "tf32", 48, 1200, "hopper"),
        ("H100", "gru", "fp32", 16, 256, "persistent"),
        ("H100", "lstm", "fp32", 64, 512, "streamed"),
        ("H100", "ln_lstm_output", "fp16", 8, 2300, "stepwise"),
        ("H100", "ln_indrnn", "bf16", 8, 650, "diagonal"),
        ("B200", "lstm", "bf16", 128, 512, "persistent"),
        ("B200", "tanh", "tf32", 16, 2000, "streamed"),
    ],
)
def test_the_planned_kernels_compile_and_fit(gpu, name, precision, B, H, engine, monkeypatch):
    masks = {"lengths": torch.ones(B, dtype=torch.int64), "resets": torch.ones(1, B, dtype=torch.bool)}
    backend, kernels = compile_for(GPUS[gpu], name, precision, B, H, monkeypatch, **(masks if "ln" in name else {}))
    assert backend == f"triton-{engine}" and list(kernels) == ["forward_loop", "backward_loop"]
    for backward, (kernel, spec, _) in enumerate(kernels.values()):
        assert kernel.asm["cubin"] and kernel.metadata.shared <= GPUS[gpu].shared_bytes
        if spec.meets:
            assert "trap" in kernel.asm["ptx"] and kernel.metadata.launch_cooperative_grid
        if spec.engine.exchanges:
            assert kernel.metadata.shared <= tilings.shared_bytes(spec, bool(backward))


@pytest.mark.parametrize(
    ("gpu", "name", "precision", "B", "H"), [("H100", "ln_lstm", "bf16", 9, 200), ("A100", "gru", "tf32", 16, 256)]
)
def test_the_kernels_for_two_directions_at_once_compile_and_fit(gpu, name, precision, B, H, monkeypatch):
    lengths = torch.ones(B, dtype=torch.int64)
    kernels = compile_for(GPUS[gpu], name, precision, B, H, monkeypatch, bidirectional=True, lengths=lengths)[1]
    assert list(kernels) == ["forward_loop", "backward_loop"]
    for backward, (kernel, spec, grid) in enumerate(kernels.values()):
        assert grid[2] == 2 and "%ctaid.z" in kernel.asm["ptx"]
        assert kernel.metadata.shared <= tilings.shared_bytes(spec, bool(backward))


@pytest.mark.parametrize("gpu", [*GPUS.values(), Gpu(90, 14, 227 * KB, 5 * KB**2), Gpu(86, 20, 99 * KB, 2 * KB**2)])
def test_programs_that_wait_are_all_resident_and_few_kernels_serve_every_batch(gpu):
    for H, directions in itertools.product([1, 17, 72, 256, 650, 1150, 4096], [1, 2]):
        recurrence = Recurrence(cell=CELLS["lstm"], H=H, precision="bf16", directions=directions)
        plans = [planner.plan_for(recurrence, B, gpu) for B in [*range(1, 300), 1000, 10**6]]
        for spec, rows, together in (launch for plan in plans for launch in plan[:2]):
            assert 1 <= rows <= 65535 and (not spec.meets or spec.tiles * rows * (1 + together) <= gpu.multiprocessors)
        assert len({plan.forward.spec for plan in plans}) <= 12


@pytest.mark.parametrize(("gpu", "name", "precision"), [("H100", "lstm", "tf32"), ("RTX 4090", "gru", "fp32")])
def test_the_single_step_compiles_and_fits(gpu, name, precision, monkeypatch):
    kernels = []

    def compile_only(function, *args, grid, warmup, **options):
        kernels.append(RUN(function, *args, grid=grid, warmup=True, **options))

    pretend(GPUS[gpu], precision, compile_only, monkeypatch)
    module = build(name, 512, 512, "cpu", precision)
    x, states = inputs_for(module, 1, 8)
    with torch.no_grad():
        module(x, as_state(states))
    (kernel,) = kernels
    assert kernel.name == "single_step" and kernel.metadata.shared <= GPUS[gpu].shared_bytes


def test_a_remembered_kernel_is_the_one_that_triton_would_pick(monkeypatch):
    start, picked, remembered = compiled.start, [], []

    class Remembered:
        function = packed_metadata = None

        def __init__(self, function, *args, grid, warmup, **options):
            self.kernel = picked[-1]

        def run(self, *args):
            remembered.append(self.kernel is picked[-1])

    def watched(function, grid, sides, numbers, constants, S):
        picked.append(RUN(function, sides, *numbers, *constants, S.constants, grid=grid, warmup=True))
        start(function, grid, sides, numbers, constants, S)

    pretend(GPUS["A100"], "fp16", lambda *args, **options: Remembered(*args, **options), monkeypatch)
    monkeypatch.setattr(compiled, "start", watched)
    monkeypatch.setattr(replay, "_is_observed", lambda: True)  # a replay would go round `start`
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda device: 0, raising=False)
    module = build("indrnn", 16, 16, "cpu", "fp16")
    for T, B in (1, 1), (16, 32), (5, 3):
        x, (state,) = inputs_for(module, T, B)
        off_the_grid = state.new_zeros(B * 16 + 1)[1:].view_as(state)
        for states, call in ([state], {}), ([off_the_grid], {}), ([], {}), ([], {"lengths": [1] * B}):
            run(module, x, states, **call)
        with torch.no_grad():
            module(x, state)
    assert all(remembered) and len(remembered) >= 2 * len(set(picked)) >= 16


def test_direct_and_replayed_launches_pass_the_arguments_that_triton_got(monkeypatch):
    launches = []

    class Kernel:
        function, packed_metadata = "function", "metadata"

        def __init__(self, function, sides, *rest, grid, warmup, **options):
            addresses = tuple(tuple(tuple(t if t is None else t.data_ptr() for t in p) for p in s) for s in sides)
            self.run(*grid, "stream", "function", "metadata", None, None, None, addresses, *rest)

        def run(self, *args):
            launches.append(args)

    pretend(GPUS["H100"], "fp16", lambda *args, **options: Kernel(*args, **options), monkeypatch)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda device: "stream", raising=False)
    module, kept, named = build("lstm", 16, 200, "cpu", "fp16"), [], []
    for _ in range(replay.RECORDED_RUN + 1):
        x, states = inputs_for(module, 3, 2)
        y, last = module(x, as_state(states))
        kept.append([*module.parameters(), *states, y, *last, *y.grad_fn.saved_tensors])
        places = {tensor.data_ptr(): place for place, tensor in enumerate(kept[-1]) if tensor is not None}
        (side,) = launches[-1][9]
        side = [[address and places[address] for address in part] for part in side]
        named.append([*launches[-1][:9], side, *launches[-1][10:]])
    assert len(launches) == len(named) and all(launch == named[0] for launch in named)


def test_without_gluon_the_portable_engine_serves_and_says_why(monkeypatch, force_engine):
    monkeypatch.setitem(sys.modules, "fastrnn_kernels.engines.hopper", None)
    monkeypatch.delattr("fastrnn_kernels.engines.hopper", raising=False)
    monkeypatch.setattr(tilings, "gluon_missing", tilings.gluon_missing.__wrapped__)
    planner.plan_for.cache_clear()
    plan = planner.plan_for(Recurrence(cell=CELLS["lstm"], H=512, precision="fp16"), 64, GPUS["H100"])
    assert plan.backend == "triton-persistent" and "Gluon" in plan.reason
