"""Peak memory, measured against an allocator that only counts."""

import gc
import weakref

import pytest
import torch

from fastrnn_bench.measure.worker.memory import no_garbage_collection, peak_mem_mb


class Block:
    pass


class CountingAllocator:
    def __init__(self):
        self.allocated = self.peak = 0

    def allocate(self, mib):
        block = Block()
        self._add(mib * 2**20)
        weakref.finalize(block, self._add, -mib * 2**20)
        return block

    def reset_peak(self):
        self.peak = self.allocated

    def _add(self, size):
        self.allocated += size
        self.peak = max(self.peak, self.allocated)


@pytest.fixture
def allocator(monkeypatch):
    allocator = CountingAllocator()
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", allocator.reset_peak)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda: allocator.allocated)
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda: allocator.peak)
    return allocator


def test_earlier_garbage_does_not_lower_the_peak(allocator):
    gc.collect()
    garbage = allocator.allocate(100)
    garbage.cycle = garbage
    del garbage

    def iteration():
        enough_to_start_a_collection = [[] for _ in range(100_000)]
        return enough_to_start_a_collection, allocator.allocate(50)

    assert peak_mem_mb(iteration) == 50 and gc.isenabled()


def test_a_collector_that_was_off_stays_off(allocator):
    with no_garbage_collection():
        peak_mem_mb(lambda: None)
        assert not gc.isenabled()
    assert gc.isenabled()
