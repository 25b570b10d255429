"""Applies `--fuser`, `--executor` and the pointwise options to TorchScript's switches, which hold for a process."""

from collections.abc import Iterable
from typing import Any

from fastrnn_bench import _compat

JitOptions = Iterable[tuple[str, Any]]

_PROFILING = {"profiling_executor": True, "profiling_mode": True, "optimise": True}
_LEGACY = {"profiling_executor": False, "profiling_mode": False, "optimise": True}
CHOICES = {
    ("fuser", "te"): _PROFILING | {"fuse_on_cpu": False, "fuse_on_gpu": True, "tensor_expressions": True},
    ("fuser", "old"): _LEGACY | {"fuse_on_cpu": False, "fuse_on_gpu": True, "tensor_expressions": False},
    ("fuser", "none"): _LEGACY | {"fuse_on_cpu": False, "fuse_on_gpu": False, "tensor_expressions": False},
    ("executor", "profiling"): _PROFILING,
    ("executor", "simple"): {"optimise": False},
    ("executor", "legacy"): _LEGACY,
}

_original: dict[str, Any] = {}  # the first value of each switch that this process has changed


def set_jit_options(options: JitOptions) -> None:
    """Sets the switches for these options, and restores any other switch that an earlier call changed."""
    for switch, value in (_original | _switches(options)).items():
        if _compat.has_jit_switch(switch):
            _original.setdefault(switch, _compat.swap_jit_switch(switch, value))


def missing_switch_notes(options: JitOptions) -> list[str]:
    """A note for each switch that these options need and this torch no longer has."""
    missing = [switch for switch in _switches(options) if not _compat.has_jit_switch(switch)]
    return [f"this torch has no TorchScript switch for {switch}, so it was not set" for switch in missing]


def _switches(options: JitOptions) -> dict[str, Any]:
    """Where two options set the same switch, the later one wins."""
    switches: dict[str, Any] = {}
    for option, value in options:
        switches |= {option: value} if option in _compat.JIT_SWITCHES else CHOICES[option, value]
    return switches
