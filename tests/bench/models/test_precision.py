"""The TF32 switches."""

import pytest
import torch

from fastrnn_bench.models.precision import PRECISIONS


@pytest.mark.parametrize(("precision", "on"), [("tf32", True), ("fp32", False)])
def test_tf32_switches_move_together_and_stay_readable(precision, on):
    PRECISIONS[precision].activate()
    backends = torch.backends
    assert {backends.cuda.matmul.fp32_precision, backends.cudnn.rnn.fp32_precision} == {"tf32" if on else "ieee"}
    assert (backends.cuda.matmul.allow_tf32, backends.cudnn.allow_tf32) == (on, on)
    assert torch.get_float32_matmul_precision() == ("high" if on else "highest")
