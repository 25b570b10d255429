"""The compile-time arguments of the jit functions: S describes a launch, and P one of its products."""

import functools
import hashlib
from dataclasses import dataclass, fields, is_dataclass
from pathlib import Path
from typing import Any

from ._compat.triton import INTERPRETED, tl
from .compiler.backend import Cell, Product, Slots
from .sizes import MMA_ALIGN, cdiv, next_power_of_2, round_up


@dataclass(frozen=True, slots=True)
class Problem:
    """What the planner plans for: a compiled cell, and the precision of its products."""

    cell: Cell
    precision: str  # "fp32", "tf32", "fp16" or "bf16"

    @property
    def directions(self) -> int:
        return self.cell.signature.directions

    @property
    def element_size(self) -> int:
        return self.cell.signature.dtype.itemsize

    @property
    def weight_bytes(self) -> int:
        return sum(each.heads * each.G * each.N * each.K for each in self.cell.products) * self.element_size

    @property
    def head_width(self) -> int:
        """The number of units that the programs of one head share among them."""
        return round_up(self.cell.width // self.cell.heads, MMA_ALIGN)

    @property
    def gates_padded(self) -> int:
        """The greatest number of gates in a product, rounded up to a power of two."""
        return next_power_of_2(max(product.G for product in self.cell.products))

    def streaming_time(self, B: int, multiprocessors: int) -> float:
        """The microseconds that memory needs for one step of both passes, at an H100's 20 KB a multiprocessor."""
        values = values_moved(self.cell, backward=False) + values_moved(self.cell, backward=True)
        return values * B * self.cell.width * self.element_size / (20e3 * multiprocessors)


def values_moved(cell: Cell, backward: bool) -> int:
    """How many values a step loads and stores for each unit."""
    tables = (cell.saved, cell.early_gradients, cell.late_gradients) if backward else (cell.inputs, cell.stored)
    return sum(len(table.items) for table in (*tables, cell.outputs))


@dataclass(frozen=True, kw_only=True)
class Shape:
    """The sizes of a launch. Each program owns a tile of BB batch rows and BH units."""

    precision: str
    BB: int
    BH: int
    warps: int
    heads: int
    head_span: int  # if one program spans all heads, the part of BH that each takes; otherwise 0
    tiles: int  # how many programs share a head of a batch row
    team: int  # `tiles` is a multiple of this (see engines/tiled/matmul.py)
    programs: int  # how many share the whole row
    programs_padded: int
    products: int
    gathers: int
    barriers: int

    @staticmethod
    def of(problem: Problem, BB: int, BH: int, warps: int, head_span: int = 0, team: int = 1) -> "Shape":
        cell, tiles = problem.cell, round_up(cdiv(problem.head_width, BH), team)
        programs = 1 if head_span else cell.heads * tiles
        return Shape(
            precision=problem.precision,
            BB=BB,
            BH=BH,
            warps=warps,
            heads=cell.heads,
            head_span=head_span,
            tiles=tiles,
            team=team,
            programs=programs,
            programs_padded=next_power_of_2(programs),
            products=len(cell.products),
            gathers=cell.gathers,
            barriers=cell.heads * len(cell.products) + cell.gathers,
        )

    @property
    def needs_sync(self) -> bool:
        """Whether programs exchange anything, in an engine whose kernel computes the products."""
        return self.tiles > 1 or (self.programs > 1 and self.gathers > 0)


@dataclass(frozen=True, kw_only=True)
class Config:
    """An engine's choices for one launch. The shared code reads these fields, and each engine adds its own."""

    needs_sync: bool = False  # programs wait for each other, so all of them must be resident at once
    cluster: int = 1  # this many neighbouring programs form a thread-block cluster
    reserved_bytes: int = 0  # of shared memory that the kernel uses behind what the compiler has allocated
    is_for_hopper: bool = False  # which rounds to TF32, and compares both halves of a word, in one instruction
    rounds_to_tf32: bool = False  # the operands of the matmul are rounded in the kernel
    scales: bool = False  # or else, fp32 operands are scaled into the range of fp16
    factor_bits: int = 16  # in Gluon's products, or 32 for TF32 as it is
    avoids_tensor_memory: bool = False  # see engines/streamed.py
    keeps_every_operand: bool = False  # each step publishes its operands to memory of its own, even in inference
    partials_size: int = 0  # the room for one product's buffer in `Workspace.partials`
    packed_size: int = 0  # the room for one program's copy of one product's weights in `Workspace.weights`
    steps_per_launch: int = 0  # 0 means the whole sequence
    prefetch_steps: int = 0 if INTERPRETED else 4  # how far ahead the L2 cache is asked for a step's inputs
    works_ahead: bool = True  # the loops load and prepare a step during the one before, which takes registers
    loads_ahead: bool = False  # or else they may only load it then
    reads_operands: bool = True  # from their sequences. If not, those exist only for the backward pass
    layers: int = 1  # how many share the launch, as a wavefront
    projects_input: bool = False  # the kernel computes the projection, and stores neither that nor the operands
    folds_sums: bool = False  # see device/sums.py
    run: int = 1  # how many neighbouring units a thread owns, where the engine decides that
    programs_per_multiprocessor: int = 1  # how many are certain to fit at once
    max_registers: int = 0  # for each thread. 0 leaves it to ptxas
    poll_delay: int = 0  # the clocks that a thread lets pass before it polls
    max_spins: int = 1 << 25  # a wait traps after this many polls, which take about ten seconds


@dataclass(frozen=True, kw_only=True)
class Slices:
    """How an engine cuts a program's weights for one product. Each engine adds its own fields."""

    gate_bits: int
    gates_padded: int  # 2 ** gate_bits
    weight_rows: int  # gates_padded * BH
    K_padded: int  # the number of the weights' columns


@dataclass(frozen=True, eq=False)
class ProductSpec:
    product: Product
    slices: Any
    shape: Shape
    engine: Any
    config: Any


@dataclass(frozen=True, eq=False)
class Spec:
    """Everything about a launch that is fixed when its kernel is compiled. `Engine.spec` makes each one only once."""

    cell: Cell
    products: tuple[ProductSpec, ...]
    shape: Shape
    engine: Any
    config: Any
    projection: ProductSpec | None = None  # x W, if the forward loop computes it at each step

    @functools.cached_property
    def constants(self) -> Any:
        """The form that kernels take. Triton caches kernels by its repr, which also covers this package's source."""
        facts = _source_digest(), self.cell.digest, self.shape, self.config, [P.slices for P in self.products]
        projection = self.projection and (self.projection.product, self.projection.slices)
        digest = hashlib.sha256(repr((facts, projection)).encode()).hexdigest()
        return _Constants(self, f"{self.engine.name}_{digest[:24]}")


class _Constants:
    """A copy of a dataclass with its integers, and the parts that are passed to functions, marked as constexpr.

    Triton 3.6 otherwise refuses the integers in shapes, and the parts as arguments.
    """

    def __init__(self, source: Any, name: str) -> None:
        self._name = name
        for field in fields(source):
            setattr(self, field.name, _constant(getattr(source, field.name), f"{name}_{field.name}"))

    def __repr__(self) -> str:
        return self._name


def _constant(value: Any, name: str) -> Any:
    if type(value) is tuple and value and isinstance(value[0], ProductSpec):
        return tuple(_constant(item, f"{name}{index}") for index, item in enumerate(value))
    is_marked = (type(value) is int or isinstance(value, ProductSpec | Slots)) and not INTERPRETED
    value = _Constants(value, name) if is_dataclass(value) else value
    return tl.constexpr(value) if is_marked else value


@functools.cache
def _source_digest() -> str:
    """Triton does not see the source of the functions that a kernel reaches through `S`."""
    package = Path(__file__).parent
    files = sorted(path for folder in ("device", "engines") for path in (package / folder).rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in [Path(__file__), *files])).hexdigest()
