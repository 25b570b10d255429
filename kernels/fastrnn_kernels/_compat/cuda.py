"""Private and version-dependent names of torch's CUDA support."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .lookup import find

# Up to 2.14, torch binds a workspace to the cuBLAS handle that it gives out.
BLAS_HANDLE_HAS_WORKSPACE = torch.__version__ < "2.15.0.dev0"

# The public functions first make sure that CUDA is initialised, which takes much of their time.
current_blas_handle: Callable[[], int] = find(torch, "_C._cuda_getCurrentBlasHandle", torch.cuda.current_blas_handle)
current_device: Callable[[], int] = find(torch, "_C._cuda_getDevice", torch.cuda.current_device)

current_stream: Callable[[int], int] = find(
    torch, "_C._cuda_getCurrentRawStream", lambda device: torch.cuda.current_stream(device).cuda_stream
)


def _public_precision(backend: str, operator: str) -> str:
    switch = torch.backends.cudnn.rnn if operator == "rnn" else torch.backends.cuda.matmul  # type: ignore[attr-defined]
    return str(switch.fp32_precision)


# Takes "cuda", and "rnn" or "matmul". The public attributes take ten times as long to read.
fp32_precision: Callable[[str, str], str] = find(torch, "_C._get_fp32_precision_getter", _public_precision)


def allocator(device: int, may_skip_dispatcher: bool) -> Callable[[Any, Any, torch.dtype], Tensor]:
    """`torch.empty_strided` on the current GPU, or on the CPU if `device` is negative.

    Inductor's version skips the dispatcher, which is two thirds of the cost. It ignores deterministic mode.
    """
    device_type = "cuda" if device >= 0 else "cpu"

    def empty_strided(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty_strided(shape, strides, dtype=dtype, device=device_type)

    path = f"_C._dynamo.guards._empty_strided_{device_type}"
    return find(torch, path, empty_strided) if may_skip_dispatcher else empty_strided
