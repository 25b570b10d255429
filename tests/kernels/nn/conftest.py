import pytest
import torch

from fastrnn_kernels._compat.triton import INTERPRETED
from tests.kernels.scan_helpers import interpreted_ir


@pytest.fixture
def fused(request):
    """The device and dtype of a fused scan. The kernels run it where they can, and the IR's interpreter elsewhere."""
    if INTERPRETED or torch.cuda.is_available():
        yield {"device": request.getfixturevalue("device"), "dtype": torch.float32}
    else:
        with interpreted_ir():
            yield {"device": "cpu", "dtype": torch.float64}
