import math

import pytest
import torch

from fastrnn_kernels import planner
from fastrnn_kernels._triton import INTERPRETED


@pytest.fixture
def device():
    """Where the kernels run: on the CPU under Triton's interpreter, or else on a GPU."""
    if INTERPRETED:
        return "cpu"
    if not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU, or TRITON_INTERPRET=1")
    return "cuda"


@pytest.fixture
def uninterpreted():
    if INTERPRETED:
        pytest.skip("runs without TRITON_INTERPRET")


@pytest.fixture(autouse=True)
def strict_and_seeded():
    """Strict fp32, unless a test turns TF32 on."""
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    torch.manual_seed(0)
    yield
    torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32 = True, False


@pytest.fixture
def force_engine(monkeypatch):
    """Leaves the planner only the named engine, however slow, and the stepwise one if that does not fit."""

    def force(name):
        kept = [entry for entry in planner.ONE_LAUNCH if entry[0].__name__ == f"{name}_tilings"]
        monkeypatch.setattr(planner, "ONE_LAUNCH", kept)
        monkeypatch.setattr(planner, "ONE_LAUNCH_ALLOWANCE", math.inf)
        planner.plan_for.cache_clear()

    yield force
    planner.plan_for.cache_clear()


@pytest.fixture
def poisoned_memory():
    """torch then fills every new tensor with NaN."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)
