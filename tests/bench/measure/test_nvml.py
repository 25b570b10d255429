"""The notes about a throttled or shared GPU, from a stand-in for the driver."""

from types import SimpleNamespace

import pynvml
import pytest
import torch

from fastrnn_bench.measure import nvml

GPU = torch.device("cuda", 0)
THROTTLED, SHARED = "the GPU was throttled by heat", "another process was using the GPU"


def refuse(*args):
    raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)


@pytest.fixture
def driver(monkeypatch):
    """A hot GPU with two processes on it. A handle is the device's UUID, and only a whole GPU has clocks."""
    state = SimpleNamespace(uuid="GPU-1234", reasons=pynvml.nvmlClocksEventReasonSwThermalSlowdown)
    functions = {
        "nvmlInit": lambda: None,
        "nvmlDeviceGetHandleByUUID": lambda uuid: uuid if uuid == state.uuid else refuse(),
        "nvmlDeviceGetDeviceHandleFromMigDeviceHandle": lambda gpu: "GPU-parent" if "MIG" in gpu else refuse(),
        "nvmlDeviceGetCurrentClocksEventReasons": lambda gpu: state.reasons if "GPU" in gpu else refuse(),
        "nvmlDeviceGetComputeRunningProcesses": lambda gpu: (
            [SimpleNamespace(pid=pid) for pid in (-1, -2)] if gpu == state.uuid else refuse()
        ),
    }
    for name, function in functions.items():
        monkeypatch.setattr(pynvml, name, function)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(uuid="1234"))
    monkeypatch.setattr(nvml, "_handles", nvml._handles.__wrapped__)  # without its cache
    return state


@pytest.mark.parametrize("uuid", ["GPU-1234", "MIG-1234"])
def test_a_whole_gpu_and_a_mig_instance_get_both_notes(driver, uuid):
    driver.uuid = uuid
    assert nvml.interference_notes(GPU, idle_workers=0) == [THROTTLED, SHARED]


def test_idle_clocks_and_the_runs_own_workers_get_no_note(driver):
    driver.reasons = pynvml.nvmlClocksEventReasonGpuIdle
    assert nvml.interference_notes(GPU, idle_workers=1) == []


@pytest.mark.parametrize(
    ("uuid", "query", "notes"),
    [
        ("GPU-1234", "nvmlDeviceGetComputeRunningProcesses", [THROTTLED]),
        ("GPU-1234", "nvmlDeviceGetCurrentClocksEventReasons", [SHARED]),
        ("MIG-1234", "nvmlDeviceGetDeviceHandleFromMigDeviceHandle", [SHARED]),
        ("GPU-1234", "nvmlInit", []),
    ],
)
def test_a_refused_query_costs_only_its_own_note(driver, monkeypatch, uuid, query, notes):
    driver.uuid = uuid
    monkeypatch.setattr(pynvml, query, refuse)
    assert nvml.interference_notes(GPU, idle_workers=0) == notes


def test_the_driver_version_needs_no_device_handle(driver, monkeypatch):
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByUUID", refuse)
    monkeypatch.setattr(pynvml, "nvmlSystemGetDriverVersion", lambda: "580.1")
    assert nvml.driver_version() == "580.1"
    monkeypatch.setattr(pynvml, "nvmlInit", refuse)
    assert nvml.driver_version() == ""
