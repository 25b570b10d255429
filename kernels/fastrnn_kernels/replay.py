"""Repeats a pass's calls to torch, cuBLAS and the kernels, without the Python that chose them.

That Python costs the host as much as the calls do, and chooses the same whenever the shapes are the same. So a pass
that keeps coming back is recorded. A recording holds no tensor and no address, and skips no work on the GPU.
"""

import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch

from . import gpu, recorder
from ._triton import launches_are_watched

RECORDED_RUN = 8  # recording a pass takes some 2 ms, and a replay saves a tenth of that
MOST_RECORDINGS = 4096  # of some 10 KiB each


@dataclass(slots=True)
class _History:
    runs: int = 0
    replay: recorder.Pass | None = None


def run(function: Callable[..., list[Any]], settings: tuple[Hashable, ...], tensors: list[Any]) -> list[Any]:
    """`function(*settings, tensors)`, on the GPU of the first tensor. The list may be empty afterwards.

    The tensors are contiguous, or None. Their shapes and dtypes must follow from the settings and the first's shape.
    """
    first = tensors[0]
    with gpu.selected(first):
        if _is_observed():
            return function(*settings, tensors)
        # Kernels are specialised to whether an address is on the 16-byte grid, and some get a part of a tensor.
        offsets = tuple([tensor if tensor is None else tensor.data_ptr() & 15 for tensor in tensors])
        history = _history(function, settings, first.__class__, first.shape, first.get_device(), offsets)
        if history.replay:
            return history.replay(tensors)
        history.runs += 1
        if history.runs < RECORDED_RUN or torch._C._is_torch_function_all_disabled():  # which blinds the recorder
            return function(*settings, tensors)
        results, history.replay = recorder.record(functools.partial(function, *settings), tensors)
        return results


@functools.lru_cache(maxsize=MOST_RECORDINGS)
def _history(*key: Hashable) -> _History:
    return _History()


def _is_observed() -> bool:
    """A replay allocates unseen by dispatch modes and by deterministic mode's fill, and launches unseen by hooks."""
    modes = torch._C._len_torch_dispatch_stack() > 0 or torch.are_deterministic_algorithms_enabled()
    return modes or launches_are_watched()
