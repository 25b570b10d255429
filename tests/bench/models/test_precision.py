"""The TF32 switches."""

import pytest
import torch

from fastrnn_bench.models.precision import PRECISIONS
from tests.bench.helpers import measure


@pytest.mark.parametrize(("precision", "on"), [("tf32", True), ("fp32", False)])
def test_tf32_switches_move_together_and_stay_readable(precision, on):
    PRECISIONS[precision].activate()
    backends = torch.backends
    assert {backends.cuda.matmul.fp32_precision, backends.cudnn.rnn.fp32_precision} == {"tf32" if on else "ieee"}
    assert (backends.cuda.matmul.allow_tf32, backends.cudnn.allow_tf32) == (on, on)
    assert torch.get_float32_matmul_precision() == ("high" if on else "highest")


@pytest.mark.parametrize(
    ("precision", "override", "noted"), [("tf32", "0", True), ("tf32", "1", False), ("fp32", "0", False)]
)
def test_a_tf32_row_says_when_the_environment_makes_it_strict(precision, override, noted, monkeypatch):
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", override)
    outcome = measure("py", "inference", precision=precision)
    assert (outcome.status, "NVIDIA_TF32_OVERRIDE=0" in outcome.message) == ("ok", noted)
