"""A `Program` is what a module's call or a scan computes: a list of maps, projections and recurrences.

Stages pass tensors to each other by name. A *sequence* is a tensor [T, B, width]. A program holds no tensor, and serves
any T. The front ends make programs, the planner chooses an engine for each recurrence, and the executor runs them.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from . import ir
from .backend import Cell

if TYPE_CHECKING:
    from .frontend.general import GeneralStep

Name = Hashable
Tensors = dict[Name, Any]


class TensorSpec(NamedTuple):
    """A tensor's shape, in which "T" and "B" stand for those sizes, and a function for the size that it makes of T.

    Its last `padding` columns hold no value.
    """

    shape: tuple[int | str | Callable[[Any], Any], ...]
    dtype: torch.dtype
    padding: int = 0

    def at(self, T: Any, B: Any) -> tuple[Any, ...]:
        named: dict[Any, Any] = {"T": T, "B": B}
        return tuple(size(T) if callable(size) else named.get(size, size) for size in self.shape)


class Map(NamedTuple):
    """Work for all steps at once, which torch does under its own autograd. `compute` gets the tensors so far, and T."""

    result: Name
    compute: Callable[[Tensors, int], Any]
    renames: Name = None  # the tensor that is the result as it is, if there is one

    @classmethod
    def renaming(cls, result: Name, source: Name) -> Map:
        return cls(result, lambda tensors, T: tensors[source], source)


class Packed(NamedTuple):
    """The name of a matrix that the executor makes by stacking others, and casting them."""

    pieces: tuple[Name, ...]
    gates: tuple[int, ...]  # how many each piece has
    dtype: torch.dtype


@dataclass(frozen=True, eq=False)
class Projection:
    """x @ weight.T for a sequence x, and a weight [N, K]. It may add a `bias`, or take a layer norm with a `gain`."""

    result: Name
    x: Name
    weight: Name
    N: int
    K: int
    dtype: torch.dtype
    bias: Name = None
    gain: Name = None
    eps: float = 0.0
    idles: bool = False  # a row whose gradient is zero must add nothing to the weight's, even if it holds a NaN

    @property
    def operands(self) -> list[Name]:
        return [self.x, self.weight, self.bias, self.gain]

    def specs(self) -> Iterator[tuple[Name, TensorSpec]]:
        shapes = ("T", "B", self.K), (self.N, self.K), (self.N,), (self.N,), ("T", "B", self.N)
        for name, shape in zip([*self.operands, self.result], shapes, strict=True):
            yield name, TensorSpec(shape, self.dtype)

    @property
    def statistics(self) -> list[Name]:
        """What the norm saves: the product, and the mean and the reciprocal standard deviation of its rows."""
        return [] if self.gain is None else [(self, "product"), (self, "mean"), (self, "rstd")]


@dataclass(frozen=True, eq=False, kw_only=True)
class Recurrence:
    """A step, run over time. A parameter, a first state or a mask may be None, which means zeros, or no mask.

    Past its length, a row keeps its state and has zero outputs. A reset zeroes the state that enters a step. If the
    cell is compiled for two directions, two recurrences share each output, and the reverse one fills its right half.
    """

    step: ir.Step = field(repr=False)
    cell: Cell = field(repr=False)
    inputs: tuple[Name, ...]
    params: tuple[Name, ...]
    matrices: tuple[Name, ...]
    first_states: tuple[Name, ...]
    lengths: Name  # [B] int64
    resets: Name  # [T, B] bool
    reverse: bool
    outputs: tuple[Name, ...]
    last_states: tuple[Name, ...]
    # States are [B, width], unless `stacked` recurrences share them as [stacked, B, width]. This one has row `index`.
    stacked: int = 0
    index: int = 0
    batch: int = 0  # B, if the step is made for one B
    idles: bool = False  # as for a projection

    @property
    def operands(self) -> list[Name]:
        return [*self.first_states, *self.inputs, *self.params, *self.matrices, self.lengths, self.resets]

    @property
    def sequences(self) -> list[Name]:
        """A name for each of the cell's buffers, which start with the inputs."""
        return [*self.inputs, *((self, n) for n in range(len(self.inputs), len(self.cell.buffers)))]

    def specs(self) -> Iterator[tuple[Name, TensorSpec]]:
        cell, dtypes, stack = self.cell, self.cell.signature, (self.stacked,) if self.stacked else ()
        for name, (row_width, used, dtype) in zip(self.sequences, cell.buffers, strict=True):
            yield name, TensorSpec(("T", "B", row_width), dtype, row_width - used)
        for name, slot, dtype in zip(self.outputs, cell.outputs.items, dtypes.outputs, strict=True):
            yield name, TensorSpec(("T", "B", slot.row_width), dtype)
        for names, kinds in (self.first_states, dtypes.first_states), (self.last_states, dtypes.last_states):
            for name, slot, dtype in zip(names, cell.states.items, kinds, strict=True):
                yield name, TensorSpec((*stack, "B", slot.width), dtype)
        for name, param, dtype in zip(self.params, self.step.params, dtypes.params, strict=True):
            width = param.blocks * (param.width or 1)
            yield name, TensorSpec(("B", width) if param.batched else (width,), dtype)
        for name, product in zip(self.matrices, cell.products, strict=True):
            yield name, TensorSpec((product.size // product.K, product.K), dtypes.dtype)


@dataclass(frozen=True, eq=False)
class GeneralRecurrence:
    """A step on tensors of any rank, with the engine that is made for it, `triton-rows` or `cuda-graph`.

    Beside `warm_up`, `forward` and `backward`, such an engine has the arguments that its backward pass `reads`, the
    spec of each tensor that it `saves`, its `backend`, the `microseconds` that it estimates for a step, and its Triton
    `source`.
    """

    step: GeneralStep = field(repr=False)
    engine: Any = field(repr=False)
    operands: Sequence[Name]  # one for each of the step's arguments
    outputs: Sequence[Name]
    last_states: Sequence[Name]
    reason: str

    @property
    def saved(self) -> list[Name]:
        return [(self, n) for n in range(len(self.engine.saves))]

    def specs(self) -> Iterator[tuple[Name, TensorSpec]]:
        step = self.step
        for name, value in zip([*self.operands, *self.last_states], [*step.arguments, *step.states], strict=True):
            yield name, TensorSpec(("T", *value.shape) if value in step.inputs else value.shape, value.dtype)
        for name, value in zip(self.outputs, step.outputs, strict=True):
            yield name, TensorSpec(("T", *value.shape), value.dtype)
        yield from zip(self.saved, self.engine.saves.values(), strict=True)


Stage = Projection | Recurrence | GeneralRecurrence


class Chain:
    """Neighbouring projections and recurrences, which go through autograd as one function.

    `operands` are the tensors that it reads. It is called with `arguments`, which have the pieces of each packed matrix
    in that matrix's place. Its `results` are the tensors that it makes and does not read itself. The forward
    pass also returns those that are `saved` for the backward pass.
    """

    def __init__(self, stages: Sequence[Stage], program: Program) -> None:
        self.stages, self.follows_cudnn, self.dtypes = tuple(stages), program.follows_cudnn, program.dtypes
        self.projections = {stage.result: stage for stage in stages if isinstance(stage, Projection)}
        self.recurrences = [stage for stage in stages if isinstance(stage, Recurrence)]
        self.general = [stage for stage in stages if isinstance(stage, GeneralRecurrence)]  # alone in its chain
        self.batch = self.recurrences[0].batch if self.recurrences else len(self.general)  # or 0, if the tensors tell
        self.cells = tuple(dict.fromkeys(stage.cell for stage in self.recurrences))

        # A recurrence follows the projections that it reads, and so has the last word on their rows, which it pads.
        self.specs = dict(pair for stage in stages for pair in stage.specs())
        for stage in self.projections.values():
            column = TensorSpec(("T", "B", 1), torch.float32)
            self.specs.update(zip(stage.statistics, (self.specs[stage.result], column, column), strict=False))

        read = dict.fromkeys(name for stage in stages for name in stage.operands if name is not None)
        made = dict.fromkeys(self.projections)
        loops: list[Any] = [*self.recurrences, *self.general]
        made |= dict.fromkeys(name for stage in loops for name in (*stage.outputs, *stage.last_states))
        self.packed = [name for name in read if isinstance(name, Packed)]
        self.plain = [name for name in read if name not in made and name not in self.packed]
        self.operands = [*self.plain, *self.packed]
        self.arguments = [*self.plain, *(piece for matrix in self.packed for piece in matrix.pieces)]
        ends = list(itertools.accumulate((len(matrix.pieces) for matrix in self.packed), initial=len(self.plain)))
        self.pieces = [slice(*pair) for pair in itertools.pairwise(ends)]  # where each matrix lies among the arguments
        self.unread = [position for position, name in enumerate(self.arguments) if name in program.unread]
        self.results = [name for name in made if name not in read]

        saved = [name for stage in self.projections.values() for name in (stage.x, *stage.statistics)]
        saved += [stage.sequences[n] for stage in self.recurrences for n in stage.cell.saved_sequences]
        saved += [name for stage in self.general for name in stage.saved]
        self.saved = [name for name in dict.fromkeys(saved) if name not in self.operands]

    def rows(self, tensor: Any) -> Any:
        """B, given the first operand or a result, whose last axis but one it is."""
        return self.batch or tensor.shape[-2]


class Program:
    """`unread` names arguments that the caller may overwrite before the backward pass, which does not read them.

    With `follows_cudnn`, fp32 products use TF32 when cuDNN's RNNs would, and otherwise when torch.matmul would.
    """

    def __init__(
        self,
        arguments: Sequence[Name],
        stages: Sequence[Map | Stage],
        results: Sequence[Name],
        unread: Collection[Name],
        follows_cudnn: bool,
    ) -> None:
        self.arguments, self.results, self.unread, self.follows_cudnn = arguments, results, unread, follows_cudnn
        dtypes = [stage.dtype for stage in stages if isinstance(stage, Projection)]
        dtypes += [stage.cell.signature.dtype for stage in stages if isinstance(stage, Recurrence)]
        dtypes += [torch.float32 for stage in stages if isinstance(stage, GeneralRecurrence)]
        self.dtypes: tuple[torch.dtype, ...] = tuple(dict.fromkeys(dtypes))  # those whose products need a precision
        self.compiled: set[Hashable] = set()  # the variants whose kernels the executor has compiled
        self.parts: list[Map | Chain] = []
        for is_map, group in itertools.groupby(stages, lambda stage: isinstance(stage, Map)):
            neighbours: list[Any] = list(group)
            self.parts += neighbours if is_map else [Chain(neighbours, self)]
        self.chains = [part for part in self.parts if isinstance(part, Chain)]
