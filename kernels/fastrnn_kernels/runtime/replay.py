"""Repeats a pass's calls to torch, cuBLAS and the kernels, without the Python that chose them.

That Python costs the host as much as the calls do, and chooses the same whenever the shapes are the same. So a pass
that keeps coming back is recorded. A recording holds no tensor and no address, and skips no work on the GPU.
"""

import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch

from .. import _compat
from . import recorder
from .launch import device_of

RECORDED_RUN = 8  # recording a pass takes some 2 ms, and a replay saves a tenth of that
MAX_RECORDINGS = 4096  # of some 10 KiB each


@dataclass(slots=True)
class _History:
    runs: int = 0
    replay: recorder.Pass | None = None


def run(function: Callable[..., list[Any]], settings: tuple[Hashable, ...], tensors: list[Any]) -> list[Any]:
    """`function(*settings, tensors)`, on the GPU of the first tensor. The list may be empty afterwards.

    The tensors are contiguous, or None. Their shapes and dtypes must follow from the settings and the first's shape.
    """
    first = tensors[0]
    with device_of(first):
        if _is_observed():
            return function(*settings, tensors)
        # Kernels are specialised to whether an address is aligned to 16 bytes, and some get only a part of a tensor.
        offsets = tuple([tensor if tensor is None else tensor.data_ptr() & 15 for tensor in tensors])
        history = _history(function, settings, first.__class__, first.shape, first.get_device(), offsets)
        if history.replay:
            return history.replay(tensors)
        history.runs += 1
        if history.runs < RECORDED_RUN or not recorder.can_record():
            return function(*settings, tensors)
        results, history.replay = recorder.record(functools.partial(function, *settings), tensors)
        return results


@functools.lru_cache(maxsize=MAX_RECORDINGS)
def _history(*key: Hashable) -> _History:
    return _History()


def _is_observed() -> bool:
    """Dispatch modes would not see a replay's allocations, and deterministic mode would not fill them."""
    return _compat.may_be_in_dispatch_mode() or torch.are_deterministic_algorithms_enabled()
