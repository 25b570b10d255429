"""The compile-time argument `S` that every jit function takes: the cell, the shape, and the engine with its config."""

import functools
import hashlib
from dataclasses import dataclass, fields, is_dataclass
from pathlib import Path
from typing import Any

from .._compat import INTERPRETED, tl
from ..cells import Cell
from ..sizes import GEMM_ALIGN, MMA_ALIGN, cdiv, next_power_of_2, round_up


@dataclass(frozen=True, slots=True)
class Recurrence:
    """What a layer computes between one h and the next."""

    cell: Cell
    H: int
    precision: str  # "fp32", "tf32", "fp16" or "bf16"
    directions: int = 1
    norm_rh: bool = False
    norm_c: bool = False
    carries_norm: bool = False
    zoneout_eval: bool = False

    @property
    def element_size(self) -> int:
        return 2 if self.precision in ("fp16", "bf16") else 4

    @property
    def weight_bytes(self) -> int:
        return self.cell.gates * self.H**2 * self.element_size

    @property
    def saves_sum(self) -> bool:
        """Whether the backward pass needs only wx + rh, and gives both the same gradient."""
        return self.cell.additive and not self.norm_rh

    @property
    def gates_padded(self) -> int:
        """The gate count, rounded up to a power of two that the kernels can split."""
        return 1 if self.cell.gates == 1 else 4

    @property
    def gates_width(self) -> int:
        """The width of a row of pre-activations or of their gradients: G * H, padded for cuBLAS."""
        return round_up(self.cell.gates * self.H, GEMM_ALIGN)

    @property
    def param_blocks(self) -> int:
        """How many H-wide gradients the backward pass sums over time: both biases, then the norms' parameters."""
        return (2 + self.norm_rh) * self.cell.gates + 2 * self.norm_c


@dataclass(frozen=True, kw_only=True)
class Shape:
    """The sizes of a launch. Each program owns a tile of BB batch rows and BH hidden units."""

    H: int
    H_padded: int
    G: int
    gates_padded: int
    gates_width: int
    y_width: int
    precision: str
    BB: int
    BH: int
    warps: int
    tiles: int  # how many programs share a batch row
    tiles_padded: int
    weight_rows: int  # how many rows of the recurrent weights each program multiplies by

    @staticmethod
    def of(recurrence: Recurrence, BB: int, BH: int, warps: int) -> "Shape":
        H, tiles = recurrence.H, cdiv(recurrence.H, BH)
        return Shape(
            H=H,
            H_padded=round_up(H, MMA_ALIGN),
            G=recurrence.cell.gates,
            gates_padded=recurrence.gates_padded,
            gates_width=recurrence.gates_width,
            y_width=recurrence.directions * H,
            precision=recurrence.precision,
            BB=BB,
            BH=BH,
            warps=warps,
            tiles=tiles,
            tiles_padded=next_power_of_2(tiles),
            weight_rows=recurrence.gates_padded * BH,
        )


@dataclass(frozen=True, kw_only=True)
class Config:
    """An engine's choices for one launch. The shared code reads these fields, and each engine adds its own."""

    needs_sync: bool = False  # programs wait for each other, so all of them must be resident at once
    rounds_to_tf32: bool = False  # the operands of the matmul are rounded in the kernel
    avoids_tensor_memory: bool = False  # see `cooperative.would_exhaust_tensor_memory`
    keeps_every_h: bool = False  # each step publishes h to memory of its own, even in inference
    steps_per_launch: int = 0  # 0 means the whole sequence
    prefetch_steps: int = 0 if INTERPRETED else 4  # how far ahead the L2 cache is asked for a step's inputs
    max_spins: int = 1 << 25  # a wait traps after this many polls, which take about ten seconds


@dataclass(frozen=True, kw_only=True)
class CellSpec:
    """A cell's jit functions, with the norms and zoneout around them."""

    name: str
    step_fwd: Any
    step_bwd: Any
    output: Any
    output_slopes: Any
    has_c: bool
    additive: bool
    norm_rh: bool
    norm_c: bool
    carries_norm: bool
    zoneout_eval: bool
    saves_sum: bool
    param_blocks: int
    shared_bias_grads: int  # how many blocks of bias_ih have the same gradient as those of bias_hh

    @staticmethod
    def of(recurrence: Recurrence) -> "CellSpec":
        sources = {field.name: recurrence for field in fields(CellSpec) if hasattr(recurrence, field.name)}
        sources |= {field.name: recurrence.cell for field in fields(CellSpec) if hasattr(recurrence.cell, field.name)}
        shared = recurrence.cell.gates if recurrence.cell.additive else 0
        return CellSpec(**{name: getattr(owner, name) for name, owner in sources.items()}, shared_bias_grads=shared)


@dataclass(frozen=True, eq=False)
class Spec:
    """Everything about a launch that is fixed when its kernel is compiled. `Engine.spec` makes each one only once."""

    cell: CellSpec
    shape: Shape
    engine: Any
    config: Any

    @functools.cached_property
    def constants(self) -> Any:
        """The form that kernels take. Triton caches kernels by its repr, which also covers this package's source."""
        numbers = [[value for value in vars(part).values() if not callable(value)] for part in (self.cell, self.shape)]
        digest = hashlib.sha256(repr((_source_digest(), numbers, self.config)).encode()).hexdigest()[:24]
        return _Constants(self, f"{self.cell.name}_{self.engine.name}_{digest}")


class _Constants:
    """A copy of a dataclass with its integers marked as constexpr, without which Triton 3.6 refuses them in shapes."""

    def __init__(self, source: Any, name: str) -> None:
        self._name = name
        for field in fields(source):
            value = getattr(source, field.name)
            if is_dataclass(value):
                value = _Constants(value, f"{name}_{field.name}")
            setattr(self, field.name, tl.constexpr(value) if type(value) is int and not INTERPRETED else value)

    def __repr__(self) -> str:
        return self._name


@functools.cache
def _source_digest() -> str:
    """Triton does not see the source of the functions that a kernel reaches through `S`."""
    package = Path(__file__).parents[1]
    files = sorted(path for folder in ("cells", "device", "engines") for path in (package / folder).rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()
