"""Every private or version-dependent name of torch that the benchmark uses. It uses none of Triton's.

Each name is looked up when it is needed, and the function that uses it says what happens when it is gone.
"""

import io
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from typing import Any

import torch

# torch 2.16 removed these functions from torch.jit, but still has them in the private modules that define them.
TORCHSCRIPT_MODULES = {"script": "torch.jit._script", "trace": "torch.jit._trace", "load": "torch.jit._serialization"}

# The getter and setter in torch._C of each TorchScript switch. A setter that has no getter returns the old value.
JIT_SWITCHES = {
    "profiling_executor": (None, "_jit_set_profiling_executor"),
    "profiling_mode": (None, "_jit_set_profiling_mode"),
    "optimise": ("_get_graph_executor_optimize", "_set_graph_executor_optimize"),
    "fuse_on_cpu": ("_jit_can_fuse_on_cpu", "_jit_override_can_fuse_on_cpu"),
    "fuse_on_gpu": ("_jit_can_fuse_on_gpu", "_jit_override_can_fuse_on_gpu"),
    "tensor_expressions": ("_jit_texpr_fuser_enabled", "_jit_set_texpr_fuser_enabled"),
    "cuda_pointwise_loop_level": ("_jit_get_te_cuda_pointwise_loop_levels", "_jit_set_te_cuda_pointwise_loop_levels"),
    "cuda_pointwise_block_count": ("_jit_get_te_cuda_pointwise_block_count", "_jit_set_te_cuda_pointwise_block_count"),
    "cuda_pointwise_block_size": ("_jit_get_te_cuda_pointwise_block_size", "_jit_set_te_cuda_pointwise_block_size"),
}

LEGACY_PROFILER = (
    ("torch.autograd.profiler_legacy", "profile"),
    ("torch.autograd", "_enable_profiler_legacy"),
    ("torch.autograd", "_disable_profiler_legacy"),
)

# The profiler events that identify a backend. If torch renames one, those rows report the backend "torch".
BACKEND_EVENTS = {
    "aten::_cudnn_rnn": "cudnn",
    "aten::miopen_rnn": "miopen",
    "aten::mkldnn_rnn_layer": "onednn",
    "Torch-Compiled Region": "inductor",
}
TORCHSCRIPT_SCOPE = 2  # RecordScope::TORCHSCRIPT_FUNCTION, the scope of the event for a scripted function's call


def has_torchscript(function: str = "script") -> bool:
    """Whether TorchScript's `script`, `trace` or `load` works. PYTORCH_JIT=0 turns the first two into no-ops."""
    switched_off = os.environ.get("PYTORCH_JIT", "").lower() in ("0", "false", "no")
    return not switched_off and _torchscript_function(function) is not None


def jit_script(function: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.jit.script`. Check `has_torchscript()` first."""
    with _without_deprecation_warnings():
        return _torchscript_function("script")(function)


def jit_trace(module: torch.nn.Module, inputs: Any) -> torch.nn.Module:
    """`torch.jit.trace`, without the second run that checks the trace. Check `has_torchscript("trace")` first."""
    with _without_deprecation_warnings():
        return _torchscript_function("trace")(module, inputs, check_trace=False)


def save_script_function(value: Any) -> bytes | None:
    """A scripted function as bytes. None for any other value, and where torch could not load the bytes again."""
    script_function = _find("torch.jit", "ScriptFunction")
    if script_function and isinstance(value, script_function) and has_torchscript("load"):
        return value.save_to_buffer({})
    return None


def load_script_function(saved: bytes) -> Callable[..., Any]:
    with _without_deprecation_warnings():
        return _torchscript_function("load")(io.BytesIO(saved))


def has_jit_switch(switch: str) -> bool:
    return all(_find("torch._C", name) for name in JIT_SWITCHES[switch] if name)


def swap_jit_switch(switch: str, value: Any) -> Any:
    """Sets a switch and returns its old value. Check `has_jit_switch` first."""
    getter, setter = JIT_SWITCHES[switch]
    if getter is None:
        return _find("torch._C", setter)(value)
    old = _find("torch._C", getter)()
    _find("torch._C", setter)(value)
    return old


def set_tf32(enabled: bool) -> None:
    """Allows or forbids TF32 in matmul and in cuDNN, for the whole process."""
    backends: Any = torch.backends
    # `allow_tf32` is deprecated. While it exists it has to agree with `fp32_precision`, or reading it raises, and
    # torch.compile reads it.
    for library in (backends.cuda.matmul, backends.cudnn):
        with suppress(AttributeError):
            library.allow_tf32 = enabled
    for operation in (backends.cuda.matmul, backends.cudnn.rnn, backends.cudnn.conv):
        operation.fp32_precision = "tf32" if enabled else "ieee"


def allows_tf32() -> bool:
    backends: Any = torch.backends
    return backends.cuda.matmul.fp32_precision == "tf32"


def host_events(call: Callable[[], Any]) -> set[tuple[str, int]]:
    """The name and scope of every operator and function that `call` runs on the host.

    The legacy profiler is preferred for two reasons. torch.profiler may attach CUPTI even when it records only the
    CPU, which slows every later kernel launch in the process. It also builds a tree of its events, which takes far
    longer than running a model of many small operators.
    """
    profile, enable, disable = (_find(module, name) for module, name in LEGACY_PROFILER)
    if not (profile and enable and disable):
        with (
            _without_deprecation_warnings(),
            torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], acc_events=True) as recording,
        ):
            call()
        return {(event.name, event.scope) for event in recording.events() or ()}

    with _without_deprecation_warnings():
        enable(profile().config())
    try:
        call()
    finally:
        threads = disable()
    return {(event.name(), event.scope()) for events in threads for event in events if event.kind() == "push"}


def torch_scan() -> Any:
    """torch's prototype of a scan, or None if it is gone."""
    if logger := _find("torch._higher_order_ops.partitioner", "logger"):
        logger.setLevel("WARNING")  # torch 2.11 leaves it printing every graph
    return _find("torch._higher_order_ops.scan", "scan")


def compile_error() -> type[Exception]:
    """What torch.compile raises for code that it cannot compile. If the name is gone, such a row is `failed`."""
    return _find("torch._dynamo.exc", "TorchDynamoException") or NotImplementedError


def is_out_of_memory(error: Exception) -> bool:
    """torch's CPU allocator raises a plain RuntimeError. If its wording changes, such a row is `failed`, not `oom`."""
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "DefaultCPUAllocator" in str(error)


def _torchscript_function(name: str) -> Any:
    return _find("torch.jit", name) or _find(TORCHSCRIPT_MODULES[name], name)


def _find(module: str, name: str) -> Any:
    """That attribute of that module, or None if either is gone."""
    try:
        return getattr(import_module(module), name, None)
    except ModuleNotFoundError:
        return None


@contextmanager
def _without_deprecation_warnings() -> Iterator[None]:
    """The benchmark uses deprecated parts of torch on purpose, and its users can do nothing about that."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        warnings.simplefilter("ignore", FutureWarning)
        yield
