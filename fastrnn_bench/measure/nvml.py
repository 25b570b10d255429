"""What the NVIDIA driver reports about a GPU. NVML may refuse any one query, which then costs only its own answer."""

import os
from collections.abc import Callable
from functools import cache
from typing import Any

import pynvml
import torch

# NVML's reasons for lowering the clocks. An idle GPU lowers them too, but that does not affect a measurement.
_THROTTLE_REASONS = {
    "its power limit": pynvml.nvmlClocksEventReasonSwPowerCap | pynvml.nvmlClocksEventReasonHwPowerBrakeSlowdown,
    "heat": pynvml.nvmlClocksEventReasonSwThermalSlowdown | pynvml.nvmlClocksEventReasonHwThermalSlowdown,
    "a hardware slowdown": pynvml.nvmlClocksEventReasonHwSlowdown,
}


def driver_version() -> str:
    return _ask(pynvml.nvmlSystemGetDriverVersion) or ""


def interference_notes(device: torch.device, idle_workers: int) -> list[str]:
    """A note for each way in which the GPU is throttled or shared right now. `idle_workers` are the run's own."""
    handles = _handles(device) if device.type == "cuda" else None
    if handles is None:
        return []
    visible, physical = handles
    reasons = _ask(pynvml.nvmlDeviceGetCurrentClocksEventReasons, physical) or 0
    notes = [f"the GPU was throttled by {cause}" for cause, mask in _THROTTLE_REASONS.items() if reasons & mask]
    processes = {process.pid for process in _ask(pynvml.nvmlDeviceGetComputeRunningProcesses, visible) or ()}
    # Inside a container the driver reports the host's process ids, so the workers are counted instead of matched by id.
    if len(processes - {os.getppid()}) > 1 + idle_workers:
        notes.append("another process was using the GPU")
    return notes


@cache
def _handles(device: torch.device) -> tuple[Any, Any] | None:
    """NVML's handles of the device that CUDA sees and of its physical GPU, or None if NVML does not know the device.

    The two differ for a MIG instance, which has its own processes but the clocks of its parent GPU. The device is
    found by its UUID, because NVML and CUDA number the devices differently.
    """
    uuid = torch.cuda.get_device_properties(device).uuid
    if gpu := _ask(pynvml.nvmlDeviceGetHandleByUUID, f"GPU-{uuid}"):
        return gpu, gpu
    if instance := _ask(pynvml.nvmlDeviceGetHandleByUUID, f"MIG-{uuid}"):
        return instance, _ask(pynvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle, instance) or instance
    return None


def _ask(query: Callable[..., Any], *arguments: Any) -> Any:
    """The answer, or None if NVML refuses."""
    try:
        pynvml.nvmlInit()
        return query(*arguments)
    except pynvml.NVMLError:
        return None
