"""The kernel that pads and trims matrices."""

import pytest
import torch
from torch.nn import functional

from fastrnn_kernels.runtime import padding


@pytest.mark.parametrize(("dtype", "K"), [(torch.float16, 33), (torch.float16, 196), (torch.float32, 1150)], ids=str)
def test_padding_and_trimming(dtype, K, device, monkeypatch):
    monkeypatch.setattr(padding, "_suits", lambda matrix: True)
    more = -K % 8
    for start in 0, 1, 0:  # the second is not aligned, and the third launches a known kernel
        matrix = torch.randn(6 * K + start, device=device).to(dtype)[start:].view(6, K)
        padded = padding.zero_padded(matrix, K + more, 8)
        assert torch.equal(padded, functional.pad(matrix, (0, more, 0, 2)))
        assert torch.equal(padding.zero_padded(matrix.view(2, 3, K), K + more), padded[:6].view(2, 3, -1))
        for add in False, True:
            out = torch.ones(7, K, dtype=dtype, device=device)
            padding.trim(padded, out[:6], add)
            assert torch.equal(out[:6], matrix + add) and (out[6] == 1).all()
