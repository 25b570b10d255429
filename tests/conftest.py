import os

import pytest
import torch


def pytest_addoption(parser):
    engines = "hopper", "persistent", "streamed", "stepwise"
    parser.addoption("--engine", choices=engines, help="on a GPU, run the kernels' tests on this engine or skip them")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        if not torch.cuda.is_available():
            pytest.skip("needs an NVIDIA GPU")
        if os.environ.get("TRITON_INTERPRET") == "1":
            pytest.skip("needs compiled kernels, and TRITON_INTERPRET is set")
