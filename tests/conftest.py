import gc
import logging
import os

import pytest
import torch

# With Python's default, full collections over torch's objects take a tenth of the tests' time.
gc.set_threshold(50_000, 20, 100)


def pytest_addoption(parser):
    engines = "cluster", "gluon", "tiled", "streamed", "stepwise", "parallel"
    parser.addoption("--engine", choices=engines, help="on a GPU, run the kernels' tests on this engine or skip them")
    parser.addoption("--plan-for", metavar="GPU", help='on a larger GPU, plan as for this one, such as "RTX 4090"')


def pytest_collection_finish():
    """pytest gives a handler to each logger that does not propagate, and Dynamo would then write its costly trace."""
    trace_log = logging.getLogger("torch.__trace")
    trace_log.handlers, trace_log.propagate = [], True


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        if not torch.cuda.is_available():
            pytest.skip("needs an NVIDIA GPU")
        if os.environ.get("TRITON_INTERPRET") == "1":
            pytest.skip("needs compiled kernels, and TRITON_INTERPRET is set")
