"""The host's path to the GPU, against a stub of the driver."""

from threading import current_thread
from unittest import mock

import pytest
import torch

import fastrnn_kernels as fk
from fastrnn_kernels import _compat
from fastrnn_kernels.runtime import launch, prepared
from tests.kernels.helpers import as_state, build, inputs_for, run
from tests.kernels.stub_driver import GPUS, STREAM, pretend

pytest.importorskip("triton")
pytestmark = pytest.mark.usefixtures("uninterpreted")


def test_a_remembered_kernel_is_the_one_that_triton_would_pick(monkeypatch):
    driver = pretend(GPUS["A100"], "fp16", monkeypatch)
    module = build("indrnn", 16, 16, "cpu", "fp16")

    def kernels_launched():
        driver.launches.clear()
        for T, B in (1, 1), (16, 32), (5, 3):
            x, (state,) = inputs_for(module, T, B)
            unaligned = state.new_zeros(B * 16 + 1)[1:].view_as(state)
            for states, call in ([state], {}), ([unaligned], {}), ([], {}), ([], {"lengths": [1] * B}):
                run(module, x, states, **call)
            with torch.no_grad():
                module(x, state)
        return [each.metadata.hash for each in driver.launches]

    remembered = kernels_launched()
    monkeypatch.setattr(_compat.triton, "can_relaunch", lambda kernel: False)
    prepared.prepare.cache_clear()
    assert remembered == kernels_launched()
    assert 4 < len(set(remembered)) < len(remembered) / 2


def with_a_map_between(cells):
    def step(x, state):
        h = cells[0](x, state[0])
        g = cells[1](h.cumsum(1), state[1])
        table = (state[2][:, :, None] * g[:, None]).logsumexp(1)
        return table, (h, g, table)

    return step


@pytest.mark.parametrize("case", ["module", pytest.param("scan", marks=pytest.mark.slow)])
def test_a_first_call_compiles_the_loops_of_both_passes_in_other_threads(case, monkeypatch):
    from triton import knobs

    driver, compiled = pretend(GPUS["A100"], "fp16", monkeypatch), {}
    monkeypatch.setattr(
        knobs.compilation, "listener", lambda metadata, **_: compiled.update({metadata["hash"]: current_thread()})
    )
    if case == "module":
        module = build("indrnn", 16, 21, "cpu", "fp16", num_layers=2, bidirectional=True)
        ys, _ = module(torch.ones(2, 3, 16).half(), lengths=[2, 1, 2])
    else:
        cell = with_a_map_between([torch.nn.RNNCell(16, 16, nonlinearity=name).half() for name in ("tanh", "relu")])
        ys, _ = fk.scan(cell, torch.ones(2, 3, 16).half(), tuple(torch.ones(3, 16).half() for _ in range(3)))
    ahead = dict(compiled)
    ys.sum().backward()
    assert {each.metadata.hash for each in driver.launches if each.metadata.name != "sum_over_batch"} == ahead.keys()
    assert len(ahead) >= (2 if case == "module" else 6) and current_thread() not in ahead.values()


def addresses(value):
    if isinstance(value, tuple):
        return [addresses(each) for each in value]
    return value.data_ptr() if isinstance(value, torch.Tensor) else value


@pytest.mark.parametrize("knows_launcher", [True, False])
@pytest.mark.parametrize(
    ("name", "B", "H", "options"),
    [("lstm", 64, 512, {}), ("indrnn", 3, 5, {"num_layers": 2, "bidirectional": True})],  # whose parts are misaligned
)
def test_direct_launches_pass_the_arguments_that_triton_passes(name, B, H, options, knows_launcher, monkeypatch):
    driver, launcher_run, counts = pretend(GPUS["H100"], "fp16", monkeypatch), launch.Launcher.run, []

    def both_ways(launcher, args, addresses, tensors):
        launcher._run_through_triton(args, tensors)
        launcher_run(launcher, args, addresses, tensors)

    monkeypatch.setattr(launch.Launcher, "run", both_ways)
    monkeypatch.setattr(_compat.triton, "_KNOWS_LAUNCHER", knows_launcher and _compat.triton._KNOWS_LAUNCHER)
    module = build(name, 16, H, "cpu", "fp16", **options)
    for T in 3, 2:
        driver.launches.clear()
        x, states = inputs_for(module, T, B)
        module(x, as_state(states))
        counts.append(len(launch._kernels))
    assert counts[0] == counts[1] and len(driver.launches) == 2 * module.num_layers
    for through_triton, direct in zip(driver.launches[::2], driver.launches[1::2], strict=True):
        assert isinstance(through_triton.args[0][0][0][0], torch.Tensor) and isinstance(direct.args[0][0][0][0], int)
        through_triton.args, direct.args = addresses(through_triton.args), addresses(direct.args)
        assert direct == through_triton


def test_a_profiler_s_hook_sees_a_direct_launch(monkeypatch):
    import triton

    pretend(GPUS["A100"], "fp16", monkeypatch)
    module, seen = build("indrnn", 16, 16, "cpu", "fp16"), []
    x, _ = inputs_for(module, 2, 3)
    for _ in range(2):
        module(x)
    monkeypatch.setattr(triton.knobs.runtime.launch_enter_hook, "calls", [lambda launch: seen.append(launch.get())])
    module(x)
    assert [launch["name"] for launch in seen] == ["forward_loop"]


def test_triton_s_launcher_in_c_gets_what_its_wrapper_would_pass(monkeypatch):
    from triton.backends.nvidia.driver import CudaLauncher

    pretend(GPUS["H100"], "fp16", monkeypatch)
    run, passed = object.__new__(CudaLauncher), []
    vars(run).update(global_scratch_size=0, profile_scratch_size=0, gsan_enabled=False)
    vars(run).update(global_scratch_align=1, profile_scratch_align=1, launch=lambda *args: passed.append(args))
    vars(run).update({name: name for name in ("launch_cooperative_grid", "launch_pdl")})
    vars(run).update({name: name for name in ("arg_annotations", "kernel_signature")})
    kernel = mock.MagicMock(run=run, function="function", packed_metadata="metadata")
    _compat.triton.relauncher(kernel, (1, 2, 3))(4, 5)
    run(1, 2, 3, STREAM, "function", "metadata", None, None, None, 4, 5)
    assert passed[0] == passed[1]
