"""The host's path to the GPU, against stubs of the driver and of cuBLAS."""

import pytest
import torch

from fastrnn_kernels import _compat
from fastrnn_kernels.runtime import cublas, launch, recorder, replay
from tests.kernels.helpers import as_state, assert_right, build, inputs_for, run
from tests.kernels.stub_driver import GPUS, STREAM, StubCublas, pretend

pytest.importorskip("triton")
pytestmark = pytest.mark.usefixtures("uninterpreted")


def test_a_remembered_kernel_is_the_one_that_triton_would_pick(monkeypatch):
    driver = pretend(GPUS["A100"], "fp16", monkeypatch)
    monkeypatch.setattr(replay, "_is_observed", lambda: True)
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
    monkeypatch.setattr(_compat, "can_relaunch", lambda kernel: False)
    assert remembered == kernels_launched()
    assert 4 < len(set(remembered)) < len(remembered) / 2


def test_direct_and_replayed_launches_pass_the_arguments_that_triton_passes(monkeypatch):
    driver = pretend(GPUS["H100"], "fp16", monkeypatch)
    module, alive, launches = build("lstm", 16, 512, "cpu", "fp16"), [], []

    def by_position(value, positions):
        if isinstance(value, tuple):
            return [by_position(each, positions) for each in value]
        address = value.data_ptr() if isinstance(value, torch.Tensor) else value
        return positions.get(address, address)

    for _ in range(replay.RECORDED_RUN + 1):
        x, states = inputs_for(module, 3, 64)
        y, last = module(x, as_state(states))
        alive.append([*module.parameters(), *states, y, *last, *y.grad_fn.saved_tensors])
        positions = {tensor.data_ptr(): f"tensor {n}" for n, tensor in enumerate(alive[-1]) if tensor is not None}
        newest = driver.launches[-1]
        launches.append([newest.metadata.hash, newest.grid, newest.stream, by_position(newest.args, positions)])
    assert len(driver.launches) == len(launches) and len(launch._kernels) == 1
    assert all(each == launches[0] for each in launches)


@pytest.fixture
def stub_cublas(monkeypatch):
    stub = StubCublas()
    monkeypatch.setattr(cublas, "_library", lambda: stub)
    monkeypatch.setattr(torch.cuda, "current_blas_handle", lambda: 1)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(_compat, "current_stream", lambda device: STREAM)
    return stub


@pytest.mark.parametrize("torch_binds_a_workspace", [False, True])
@pytest.mark.parametrize(("a_transposed", "b_transposed"), [(False, False), (False, True), (True, False)])
def test_direct_and_replayed_gemms(a_transposed, b_transposed, torch_binds_a_workspace, stub_cublas, monkeypatch):
    monkeypatch.setattr(_compat, "BLAS_HANDLE_HAS_WORKSPACE", torch_binds_a_workspace)

    def add_product(tensors):
        cublas.gemm(tensors[0], a_transposed, tensors[1], b_transposed, tensors[2], 3, 4, 5, True, True)
        return [tensors[2]]

    def check(function):
        a, b, out = torch.randn(7, 7), torch.randn(8, 8), torch.randn(3, 6)
        expected = out.clone()
        expected[:, :4] += (a.T if a_transposed else a)[:3, :5] @ (b.T if b_transposed else b)[:5, :4]
        result = function([a, b, out])
        torch.testing.assert_close(out, expected)
        return result

    check(check(lambda tensors: recorder.record(add_product, tensors))[1])
    assert [call.workspace is None for call in stub_cublas.calls] == [torch_binds_a_workspace] * 2
    assert stub_cublas.workspace is None  # the handle must not keep memory that has been freed


def test_a_gemm_past_32_bit_sizes_is_refused(stub_cublas):
    one = torch.ones(1, 1)
    with pytest.raises(ValueError, match=r"below 2\*\*31.*T \* B"):
        cublas.gemm(one, False, one, False, one, 2**31, 1, 1, False, False)
    assert not stub_cublas.calls


@pytest.mark.gpu
def test_gemms_with_a_workspace_of_ours_are_right_and_can_be_captured(monkeypatch):
    monkeypatch.setattr(_compat, "BLAS_HANDLE_HAS_WORKSPACE", False)
    module = build("lstm", 64, 128, "cuda")
    x, states = inputs_for(module, 100, 64)
    assert_right(module, x, states)
    with torch.no_grad():
        expected, graph = module(x)[0], torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            y = module(x)[0]
    graph.replay()
    torch.testing.assert_close(y, expected)
