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


def triton(device: torch.device) -> str | None:
    if device.type != "cuda":
        return "needs an NVIDIA GPU"
    return triton_interpreter(device) or _toolchain("C", "CC", ["gcc", "clang"])


def triton_interpreter(device: torch.device) -> str | None:
    return None if importlib.util.find_spec("triton") else "needs triton, which is not installed"


def torchvision(device: torch.device) -> str | None:
    if importlib.util.find_spec("torchvision") is None:
        return "needs torchvision: pip install torchvision, or install this package with its extra, [vision]"
    return None


def traced_torchvision(device: torch.device) -> str | None:
    return torchvision(device) or _torchscript_function("trace")


TORCHSCRIPT = (torchscript, traced_torchvision)  # the requirements of the models that run in TorchScript


def inductor(device: torch.device) -> str | None:
    if device.type == "cuda":
        return triton(device)
    return _toolchain("C++", "CXX", ["clang++" if sys.platform == "darwin" else "g++"])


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
