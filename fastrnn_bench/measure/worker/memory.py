"""Measures peak GPU memory, and keeps Python's garbage collector from disturbing a measurement."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch


@contextmanager
def no_garbage_collection() -> Iterator[None]:
    """A collection would slow a sample at random, or free memory in the middle of a graph capture or a measurement."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def peak_mem_mb(iteration: Callable[[], object]) -> float:
    """The most that the iteration allocates on the current GPU, on top of what is allocated when it starts."""
    with no_garbage_collection():  # the tensors that it frees would be subtracted from the peak
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        iteration()
        return (torch.cuda.max_memory_allocated() - before) / 2**20
