"""What the NVIDIA driver reports about a GPU. NVML may refuse any one query, which then costs only its own answer."""

import os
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
    try:
        pynvml.nvmlInit()
        return pynvml.nvmlSystemGetDriverVersion()
    except pynvml.NVMLError:
        return ""


def interference_notes(device: torch.device, idle_workers: int) -> list[str]:
    """A note for each way in which the GPU is throttled or shared right now. `idle_workers` are the run's own."""
    handles = _handles(device) if device.type == "cuda" else None
    if handles is None:
        return []
    visible, physical = handles
    return _throttling_notes(physical) + _sharing_notes(visible, idle_workers)


def _throttling_notes(gpu: Any) -> list[str]:
    try:
        reasons = pynvml.nvmlDeviceGetCurrentClocksEventReasons(gpu)
    except pynvml.NVMLError:
        return []
    return [f"the GPU was throttled by {cause}" for cause, mask in _THROTTLE_REASONS.items() if reasons & mask]


def _sharing_notes(gpu: Any, idle_workers: int) -> list[str]:
    try:
        processes = {process.pid for process in pynvml.nvmlDeviceGetComputeRunningProcesses(gpu)}
    except pynvml.NVMLError:
        return []
    # Inside a container the driver reports the host's process ids, so the workers are counted instead of matched by id.
    return ["another process was using the GPU"] if len(processes - {os.getppid()}) > 1 + idle_workers else []


@cache
def _handles(device: torch.device) -> tuple[Any, Any] | None:
    """NVML's handles of the device that CUDA sees and of its physical GPU, or None if NVML does not know the device.

    The two differ for a MIG instance, which has its own processes but the clocks of its parent GPU. The device is
    found by its UUID, because NVML and CUDA number the devices differently.
    """
    uuid = torch.cuda.get_device_properties(device).uuid
    for prefix in ("GPU", "MIG"):
        try:
            pynvml.nvmlInit()
            handle = pynvml.nvmlDeviceGetHandleByUUID(f"{prefix}-{uuid}")
        except pynvml.NVMLError:
            continue
        try:
            return handle, pynvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(handle) if prefix == "MIG" else handle
        except pynvml.NVMLError:
            return handle, handle
    return None
