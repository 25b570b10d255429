"""Everything about a launch that is fixed when its kernel is compiled."""

import bisect
import copy
import functools
import hashlib
from dataclasses import dataclass, fields
from typing import NamedTuple

from .._triton import INTERPRETED, tl
from ..cells import Cell
from .engine import Engine

ALIGNMENT = 16  # rows of h are padded with zeros to a multiple of this: the shortest product of the tensor cores
GRAIN = 8  # cuBLAS has its fast kernels only for an N and a K that are multiples of this


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(n: int) -> int:
    """The smallest power of two that is at least n."""
    return 1 << (n - 1).bit_length()


def _slices(start: int, end: int, widest: int) -> tuple[int, ...]:
    """Widths that cover a range, so that 768 does not cost 1024. Each is a power of two that divides its start."""
    if start == end:
        return ()
    width = min(1 << (end - start).bit_length() - 1, start & -start or end, widest)
    return width, *_slices(start + width, end, widest)


def padded(n: int, multiple: int = ALIGNMENT) -> int:
    return cdiv(n, multiple) * multiple


class Recurrence(NamedTuple):
    """The mathematics between one h and the next."""

    cell: Cell
    H: int
    precision: str  # "fp32", "tf32", "fp16" or "bf16"
    directions: int = 1
    norms_q: bool = False
    norms_c: bool = False
    carries_norm: bool = False
    blends: bool = False  # zoneout in eval

    @property
    def element_size(self) -> int:
        return 2 if self.precision in ("fp16", "bf16") else 4

    @property
    def weight_bytes(self) -> int:
        return self.cell.gates * self.H**2 * self.element_size

    @property
    def merged(self) -> bool:
        """Whether the backward pass needs only p + q, and gives both the same gradient."""
        return self.cell.additive and not self.norms_q

    @property
    def lanes(self) -> int:
        """Rows of a weight tile per hidden unit: the gates, padded to a power of two that the kernels can split."""
        return 1 if self.cell.gates == 1 else 4

    @property
    def width(self) -> int:
        """Of a row of pre-activations or their gradients: G*H, padded for cuBLAS."""
        return padded(self.cell.gates * self.H, GRAIN)

    @property
    def sums(self) -> int:
        """How many H-wide gradients the backward pass sums over time: both biases, then the norms' parameters."""
        return (2 + self.norms_q) * self.cell.gates + 2 * self.norms_c


@dataclass(frozen=True, kw_only=True)
class Tiling:
    """A program's share: BH hidden units of BB batch rows."""

    engine: Engine
    BB: int
    BH: int
    warps: int
    BK: int = 0  # the streamed and Hopper engines cut the weights' H columns into slices of at most this many
    in_registers: int = 0  # how many of the weights' H columns the Hopper engine holds in registers


class Piece(NamedTuple):
    """Units of h that the Hopper engine polls for at once, and the slices of the weights that they meet."""

    start: int
    width: int
    first: int
    last: int


class Spec:
    """A recurrence and a tiling, flattened into the one compile-time argument, `S`, of every jit function."""

    counter_stride = 32  # int32s: a cache line for each counter
    patience = 1 << 25  # polls, some ten seconds' worth, after which a wait traps
    stages = 3  # slices that the streamed engine has in flight
    pools = 2  # a step pools at most twice: for the norm of q and for that of c
    lookahead = 4  # steps between asking the L2 cache for a tile and reading it

    def __init__(self, recurrence: Recurrence, tiling: Tiling) -> None:
        self.cell, self.H, self.precision = recurrence.cell, recurrence.H, recurrence.precision
        self.norms_q, self.norms_c, self.carries_norm = recurrence.norms_q, recurrence.norms_c, recurrence.carries_norm
        self.blends, self.merged = recurrence.blends, recurrence.merged
        self.G, self.lanes, self.sums = recurrence.cell.gates, recurrence.lanes, recurrence.sums
        self.twins = self.G if self.cell.additive else 0  # the sums for bias_ih, where they are those for bias_hh
        self.engine, self.BB, self.BH, self.BK = tiling.engine, tiling.BB, tiling.BH, tiling.BK
        self.warps = tiling.warps
        self.HP, self.p_width, self.y_width = padded(self.H), recurrence.width, recurrence.directions * self.H
        self.tiles = cdiv(self.H, self.BH)
        self.tiles_padded = power_of_two(self.tiles)
        self.meets = self.engine.exchanges and self.tiles > 1
        self.polls = self.meets and self.engine.polls
        self.interpreted = INTERPRETED
        self.warms = not self.engine.one_step and not INTERPRETED
        self.dot_precision = "tf32x3" if self.precision == "fp32" else "tf32"
        multiplies = not (self.cell.diagonal or self.engine.one_step)  # on the tensor cores, and not through cuBLAS
        self.rounds_to_tf32 = self.precision == "tf32" and multiplies and not INTERPRETED
        self.copies_weights = not self.engine.polls and (self.BK > 0 or self.rounds_to_tf32)
        # The product's length. On Hopper a slice of dh needs 16 units for each warp.
        self.depth = padded(self.H, min(self.BK, 16 * self.warps) if self.engine.polls else self.BK or ALIGNMENT)
        self.in_registers, widest = min(tiling.in_registers, self.depth), self.BK or self.depth
        self.widths = _slices(0, self.in_registers, widest) + _slices(self.in_registers, self.depth, widest)
        self.starts = tuple(sum(self.widths[:index]) for index in range(len(self.widths)))
        # The floats that a row of the grid needs for the parts of dh that its programs send each other.
        posts = self.polls if self.engine.polls else self.engine.exchanges
        self.mailboxes = 2 * self.tiles * self.BB * max(self.depth, self.tiles * self.BH) if posts else 0
        if self.engine.polls:
            self.warpgroups = self.BB > 8  # see hopper/product.py
            # Warps that are left over share a row. But TF32's scale and a norm each look at a whole row, and one warp
            # does that without a barrier.
            spare, scaled = max(1, self.warps // self.BB), self.precision == "tf32"
            self.warps_to_a_tile_row = 1 if (scaled or self.norms_q) and self.BH <= 64 else spare
            self.warps_to_a_polled_row = 1 if scaled else spare
            self.pieces = self._pieces(recurrence.element_size)

    def _pieces(self, element_size: int) -> tuple[Piece, ...]:
        """Beside its weights, a thread has registers for 8 loads of 16 bytes; a program is fastest with 8192 values."""
        if not self.meets:
            return (Piece(0, self.BH, 0, len(self.widths)),)
        loads = 8 * 32 * self.warps_to_a_polled_row // cdiv(self.BB, self.warps)
        widest = min(loads * 16 // element_size, 8192 // self.BB)
        pieces = []
        for start in range(0, self.depth, widest):
            first, last = (bisect.bisect_left(self.starts, unit) for unit in (start, start + widest))
            pieces.append(Piece(start, min(widest, power_of_two(self.depth - start)), first, last))
        return tuple(pieces)

    @functools.cached_property
    def cache_key(self) -> str:
        """Triton's key for this argument. It covers the source of the functions inside, so an edit recompiles."""
        parts = [getattr(owner, field.name) for owner in (self.cell, self.engine) for field in fields(owner)]
        sources = [part.cache_key for part in parts if hasattr(part, "cache_key")]
        settings = [(name, value) for name, value in (vars(Spec) | vars(self)).items() if isinstance(value, int | str)]
        cuts = [(name, value) for name, value in vars(self).items() if isinstance(value, tuple)]
        return hashlib.sha256(repr((sources, settings, cuts)).encode()).hexdigest()[:24]

    @functools.cached_property
    def constants(self) -> "Spec":
        """The copy that kernels take. Triton 3.6 accepts a number in a shape or a range only if it is marked so."""
        marked = copy.copy(self)
        marked.cache_key = self.cache_key
        vars(marked).update(
            {name: tl.constexpr(value) for name, value in (vars(Spec) | vars(self)).items() if type(value) is int}
        )
        return self if INTERPRETED else marked

    def __repr__(self) -> str:
        return f"{self.cell.name}_{self.engine.name}_{self.cache_key}"
