"""What the planner knows of the GPU that a call runs on."""

import functools
import importlib
from typing import Any, NamedTuple

import torch

from . import _compat

RESERVED_SMS = "FASTRNN_RESERVED_SMS"
MAX_CLUSTER = 16  # programs, on Hopper


class Gpu(NamedTuple):
    capability: int  # 90 for sm_90
    multiprocessors: int  # those that a launch may occupy
    shared_bytes: int  # the most that one program can have
    l2_bytes: int
    has_reserved: bool = False  # a launch could spread to other multiprocessors, and must leave them free
    clusters: tuple[int, ...] = ()  # how many clusters of 1, 2, ... programs fit at once, where the kernels use them

    def room(self, cluster: int) -> int:
        """How many programs fit at once in clusters of this size, with a multiprocessor for each."""
        if cluster == 1:
            return self.multiprocessors
        return cluster * self.clusters[cluster - 1] if cluster <= len(self.clusters) else 0


def available(device: torch.device) -> Gpu:
    """The part of the GPU that a launch on the current stream may use."""
    whole, in_context = describe(device), _context_multiprocessors(device)
    count = min(whole.multiprocessors, in_context) if in_context else whole.multiprocessors
    if reserved := _compat.environment.get(RESERVED_SMS):
        if not reserved.strip().isdecimal() or int(reserved) >= count:
            raise ValueError(f"{RESERVED_SMS} must be a whole number from 0 to {count - 1}, got {reserved!r}")
        whole, count = whole._replace(has_reserved=int(reserved) > 0), count - int(reserved)
    # The driver says how many clusters fit only for the whole GPU.
    return whole if count == whole.multiprocessors else whole._replace(multiprocessors=count, clusters=())


@functools.cache
def describe(device: torch.device) -> Gpu:
    """The whole GPU. Under MPS, the driver already reports only the multiprocessors that this client may use."""
    found: Any = torch.cuda.get_device_properties(device)
    capability = 10 * found.major + found.minor
    whole = Gpu(capability, found.multi_processor_count, found.shared_memory_per_block_optin, found.L2_cache_size)
    return whole._replace(clusters=_count_clusters(device.index, whole)) if capability == 90 and _driver() else whole


def _count_clusters(device: int, gpu: Gpu) -> tuple[int, ...]:
    """A cluster lies within one GPC, and their sizes differ from one H100 to the next. So the driver is asked, about an
    empty kernel that takes a whole multiprocessor. A driver that cannot assemble that kernel counts none."""
    driver, counts = _driver(), []
    driver.cuCtxPushCurrent(driver.CUcontext(_primary_context(device)))
    error, module = driver.cuModuleLoadData(b".version 7.8\n.target sm_90\n.entry empty() { ret; }\0")
    if not error:
        kernel, attributes = driver.cuModuleGetFunction(module, b"empty")[1], driver.CUfunction_attribute
        driver.cuFuncSetAttribute(kernel, attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, gpu.shared_bytes)
        driver.cuFuncSetAttribute(kernel, attributes.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1)
        for size in range(1, MAX_CLUSTER + 1):
            error, count = driver.cuOccupancyMaxActiveClusters(kernel, _cluster_launch(size, gpu.shared_bytes))
            counts.append(0 if error else min(count, gpu.multiprocessors // size))
    driver.cuCtxPopCurrent()
    return tuple(counts)


def _cluster_launch(size: int, shared_bytes: int) -> Any:
    driver = _driver()
    config, attribute = driver.CUlaunchConfig(), driver.CUlaunchAttribute()
    attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    cluster = attribute.value.clusterDim
    cluster.x, cluster.y, cluster.z = config.gridDimX, config.gridDimY, config.gridDimZ = size, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = 256, 1, 1
    config.sharedMemBytes, config.attrs, config.numAttrs = shared_bytes, [attribute], 1
    return config


def _context_multiprocessors(device: torch.device) -> int:
    """How many the current stream's context has, which in a green context is only a part of the GPU.

    It is 0 where there is no green context: in torch's own, before CUDA 12.4, and on a thread that has no context yet.
    """
    if (driver := _driver()) is None:
        return 0
    error, context = driver.cuStreamGetCtx(_compat.cuda.current_stream(index := device.index))
    if error or int(context) == _primary_context(index):  # The query below takes longer than a launch.
        return 0
    error, resource = driver.cuCtxGetDevResource(context, driver.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM)
    return 0 if error else int(resource.sm.smCount)


@functools.cache
def _primary_context(device: int) -> int:
    """The context that torch works in unless it is given another. It has the whole GPU."""
    return int(_driver().cuDevicePrimaryCtxRetain(_driver().cuDeviceGet(device)[1])[1] or 0)


@functools.cache
def _driver() -> Any:
    """CUDA's driver API, if it has green contexts. torch installs the bindings, except on a Python that lacks them."""
    try:
        driver = importlib.import_module("cuda.bindings.driver")
    except ModuleNotFoundError:
        return None
    return driver if driver.cuDriverGetVersion()[1] >= 12040 else None
