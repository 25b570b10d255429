"""Cuts a pass's large weights into tiles, one for each product program. Times are microseconds on an H100."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ...sizes import KB, cdiv, next_power_of_2

TILE_BYTES = 128 * KB  # half of a multiprocessor's registers. A tile gets there through shared memory
PIECES = {"fp32": 2, "tf32": 1, "fp16": 0, "bf16": 0}


class Weight(NamedTuple):
    """It maps K numbers to N, in `products` products at each step."""

    K: int
    N: int
    precision: str
    products: int = 1


class Tiles(NamedTuple):
    weight: Weight
    BK: int
    BN: int

    @property
    def splits(self) -> int:
        """How many partial results a product has."""
        return cdiv(self.weight.K, self.BK)

    @property
    def programs(self) -> int:
        return self.splits * cdiv(self.weight.N, self.BN)

    @property
    def operand_words(self) -> int:
        return self.splits * self.BK

    @property
    def result_words(self) -> int:
        """Of each partial result."""
        return cdiv(self.weight.N, self.BN) * self.BN

    @property
    def words(self) -> int:
        """Of one product, in each mailbox."""
        return self.operand_words + self.splits * self.result_words

    @property
    def polled_words(self) -> int:
        """By a row program, for one row's result."""
        return self.splits * next_power_of_2(self.weight.N)

    @property
    def block_time(self) -> float:
        """For how long one block of rows occupies a product program."""
        matmuls = 3 if self.weight.precision == "fp32" else 1
        return 0.85 + self.BK / 1000 + self.BN / 250 + matmuls * self.BK * self.BN / 600_000

    def latency(self, rows: int = 1) -> float:
        """From a row program's sending to its having the result for its rows, if the product programs are idle."""
        return 0.9 + self.block_time + rows * self.polled_words / 12_000


def share_out(weights: Sequence[Weight], programs: int, shared_bytes: int) -> list[Tiles] | None:
    """Each weight's tiles, with at most this many programs in all, or None if they do not fit.

    Each starts with the fewest programs. The others go, one change at a time, to where each saves the most time.
    """
    options = [list(_options(weight, min(TILE_BYTES, shared_bytes))) for weight in weights]
    chosen = [min(own, key=lambda tiles: (tiles.programs, tiles.latency())) for own in options]
    if (spare := programs - sum(tiles.programs for tiles in chosen)) < 0:
        return None
    while changes := [
        (old.weight.products * (old.latency() - new.latency()) / (new.programs - old.programs), index, new)
        for index, old in enumerate(chosen)
        for new in options[index]
        if old.programs < new.programs <= old.programs + spare and new.latency() < 0.95 * old.latency()
    ]:
        _, index, new = max(changes)
        spare -= new.programs - chosen[index].programs
        chosen[index] = new
    return chosen


def _options(weight: Weight, tile_bytes: int) -> Iterator[Tiles]:
    for BK, BN in itertools.product((128, 256, 512), (32, 64, 128)):
        if BK * BN * (4 if weight.precision == "fp32" else 2) <= tile_bytes:
            yield Tiles(weight, BK, BN)
