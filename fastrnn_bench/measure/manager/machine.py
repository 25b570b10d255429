"""Describes the machine and the commit for run.json. Run folders get shared, so it names no host, user or path."""

import hashlib
import os
import platform
import re
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from fastrnn_bench import __version__
from fastrnn_bench.errors import InputError
from fastrnn_bench.measure import nvml
from fastrnn_bench.repository import try_git


def describe_machine(device: torch.device, plugins: Sequence[str] = ()) -> dict[str, Any]:
    description: dict[str, Any] = {
        "device_name": _cpu_name(),
        "cpu": _cpu_name(),
        "cpu_threads": torch.get_num_threads(),
        "system": f"{platform.system()} {platform.machine()}",
        "python_version": platform.python_version(),
        "fastrnn_bench_version": __version__,
        "torch_version": str(torch.__version__),
        "triton_version": _installed_version("triton"),
    }
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        description |= {
            "device_name": gpu.name,
            "compute_capability": f"{gpu.major}.{gpu.minor}",
            "multiprocessors": gpu.multi_processor_count,
            "memory_mb": gpu.total_memory // 2**20,
            "driver_version": nvml.driver_version(),
            "cuda_version": torch.version.cuda,
            "cudnn_version": torch.backends.cudnn.version(),
        }
    return description | ({"packages": _packages_digest()} if plugins else {})


def _packages_digest() -> str:
    """It changes with any installed package. A plugin may import any, and then its commit does not tell its code."""
    versions = sorted({f"{package.name} {package.version}" for package in metadata.distributions()})
    return hashlib.sha256("\n".join(versions).encode()).hexdigest()[:10]


def current_commit() -> str:
    """The commit of the working directory's repository. In a copy without one it is FASTRNN_COMMIT, if that is set."""
    if commit := try_git("rev-parse", "--verify", "HEAD"):
        return commit
    commit = os.environ.get("FASTRNN_COMMIT", "").strip().lower()
    if commit and not re.fullmatch("[0-9a-f]{40}|[0-9a-f]{64}", commit):
        raise InputError(f"FASTRNN_COMMIT must be a commit's full hash, not {commit!r}")
    return commit


def has_uncommitted_changes() -> bool | None:
    """Whether a tracked file differs from that commit, or None outside a repository.

    Untracked files do not count, as with `git describe --dirty`: an earlier run's folder is usually one.
    """
    changes = try_git("--no-optional-locks", "status", "--porcelain", "--untracked-files=no")
    return None if changes is None else bool(changes)


def _cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    found = re.search(r"^model name\s*: (.+)", info.read_text(), re.MULTILINE) if info.exists() else None
    return found[1].strip() if found else f"{platform.machine()} CPU"


def _installed_version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return ""
