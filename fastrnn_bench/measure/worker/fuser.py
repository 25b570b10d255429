"""TorchScript's switches, which hold for a whole process, and what `--fuser` and `--executor` do to them."""

from collections.abc import Iterable
from typing import Any

import torch

# Each switch's getter and setter in torch._C. Without a getter, the setter returns the value that it replaces.
_SWITCHES = {
    "profiling_executor": (None, "_jit_set_profiling_executor"),
    "profiling_mode": (None, "_jit_set_profiling_mode"),
    "optimise": ("_get_graph_executor_optimize", "_set_graph_executor_optimize"),
    "fuse_on_cpu": ("_jit_can_fuse_on_cpu", "_jit_override_can_fuse_on_cpu"),
    "fuse_on_gpu": ("_jit_can_fuse_on_gpu", "_jit_override_can_fuse_on_gpu"),
    "tensor_expressions": ("_jit_texpr_fuser_enabled", "_jit_set_texpr_fuser_enabled"),
    **{
        f"cuda_pointwise_{option}": (f"_jit_get_te_cuda_pointwise_{name}", f"_jit_set_te_cuda_pointwise_{name}")
        for option, name in (("loop_level", "loop_levels"), ("block_count",) * 2, ("block_size",) * 2)
    },
}

_PROFILING = {"profiling_executor": True, "profiling_mode": True, "optimise": True}
_LEGACY = {"profiling_executor": False, "profiling_mode": False, "optimise": True}
_CHOICES = {
    ("fuser", "te"): _PROFILING | {"fuse_on_cpu": False, "fuse_on_gpu": True, "tensor_expressions": True},
    ("fuser", "old"): _LEGACY | {"fuse_on_cpu": False, "fuse_on_gpu": True, "tensor_expressions": False},
    ("fuser", "none"): _LEGACY | {"fuse_on_cpu": False, "fuse_on_gpu": False, "tensor_expressions": False},
    ("executor", "profiling"): _PROFILING,
    ("executor", "simple"): {"optimise": False},
    ("executor", "legacy"): _LEGACY,
}


_before: dict[str, Any] = {}  # of each switch that this process has touched


def set_jit_options(options: Iterable[tuple[str, Any]]) -> None:
    """Later options win. What an earlier call changed and this one does not ask for is put back."""
    wanted = dict(_before)
    for option, value in options:
        wanted |= {option: value} if option in _SWITCHES else _CHOICES[option, value]
    for switch, value in wanted.items():
        _before.setdefault(switch, _exchange(switch, value))


def _exchange(switch: str, value: Any) -> Any:
    getter, setter = _SWITCHES[switch]
    before = getattr(torch._C, getter)() if getter else None
    replaced = getattr(torch._C, setter)(value)
    return before if getter else replaced
