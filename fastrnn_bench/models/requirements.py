"""What a model can require of the machine. Each function returns the reason why it is not met, or None."""

import importlib.util
import os
import shutil
import sys
import sysconfig
from pathlib import Path

import torch

from fastrnn_bench import _compat


def nothing(device: torch.device) -> None:
    return None


def torchscript(device: torch.device) -> str | None:
    return _torchscript_function("script")


def ampere(device: torch.device) -> str | None:
    """ROCm's torch calls an AMD card "cuda" too, and gives it a compute capability."""
    if device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device) >= (8, 0):
        return None
    return "needs an NVIDIA GPU of compute capability 8.0 or more"


def tf32(device: torch.device) -> str | None:
    if reason := ampere(device):
        return f"TF32 {reason}"
    return "NVIDIA_TF32_OVERRIDE=0 switches TF32 off" if os.environ.get("NVIDIA_TF32_OVERRIDE") == "0" else None


def triton(device: torch.device) -> str | None:
    """On any other device, fastrnn_kernels would run its fallback. Like Inductor, it needs Triton and a compiler."""
    return ampere(device) or inductor(device)


def triton_interpreter(device: torch.device) -> str | None:
    return None if importlib.util.find_spec("triton") else "needs triton, which is not installed"


def cudnn(device: torch.device) -> str | None:
    if device.type != "cuda" or torch.version.hip:
        return "needs an NVIDIA GPU"
    return None if (torch.backends.cudnn.version() or 0) // 10_000 == 9 else "needs a torch with cuDNN 9"


def flashrnn(device: torch.device) -> str | None:
    if importlib.util.find_spec("flashrnn") is None:
        return "needs flashrnn: install this package with its extra, [rivals]"
    return triton(device)


def torchvision(device: torch.device) -> str | None:
    if importlib.util.find_spec("torchvision") is None:
        return "needs torchvision: pip install torchvision, or install this package with its extra, [vision]"
    return None


def traced_torchvision(device: torch.device) -> str | None:
    return torchvision(device) or _torchscript_function("trace")


TORCHSCRIPT = (torchscript, traced_torchvision)  # the requirements of the models that run in TorchScript


def inductor(device: torch.device) -> str | None:
    if device.type == "cuda":
        return triton_interpreter(device) or _toolchain("C", "CC", ["gcc", "clang"])
    return _toolchain("C++", "CXX", ["clang++" if sys.platform == "darwin" else "g++"])


def torch_scan(device: torch.device) -> str | None:
    return inductor(device) if _compat.torch_scan() else f"torch {torch.__version__} has no scan"


def _torchscript_function(name: str) -> str | None:
    if _compat.has_torchscript(name):
        return None
    return f"torch {torch.__version__} has no TorchScript, or PYTORCH_JIT switches it off"


def _toolchain(language: str, variable: str, defaults: list[str]) -> str | None:
    compilers = [os.environ[variable]] if variable in os.environ else defaults
    if not any(map(shutil.which, compilers)):
        return f"needs a {language} compiler: install {defaults[0]}, or set {variable} to one"
    if not Path(sysconfig.get_config_var("INCLUDEPY"), "Python.h").exists():
        return "needs Python's C headers (python3-dev) to compile"
    return None
