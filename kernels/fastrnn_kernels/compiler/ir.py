"""The compiler's intermediate representation: one time step of a cell, as a graph of pointwise values.

The front end makes a `Step` from the user's PyTorch code. The back end derives its gradient and generates Triton.

Every value is a matrix [B, width]. An operator combines unit j of its arguments into unit j of its result, so a tensor
that holds G gates is G separate values. A value of width 0 is a column [B, 1] or a constant, and broadcasts against
any width. Only `matmul`, `row_sum` and `moments` read across units, and nothing reads across batch rows. Values are
computed in fp32, or are boolean, whatever the dtype of the tensors that they are loaded from.

| `op`      | `args`          | `attr`           | Value                                                             |
|-----------|-----------------|------------------|-------------------------------------------------------------------|
| state     |                 | index            | A state as it enters the step                                     |
| input     |                 | (index, block)   | One block of this step's row of a sequence                        |
| param     |                 | (index, block)   | One block of a tensor that is the same at every step              |
| constant  |                 | float or bool    | A number                                                          |
| matmul    | operand         | index            | All gates of operand @ weight.T. Use `item` to take one           |
| moments   | blocks of a row |                  | Mean (item 0) and biased variance (item 1) of blocks of one width |
| item      | matmul, moments | index            | One of its argument's results                                     |
| row_sum   | blocks of a row |                  | The sum over all units of all blocks, as a column                 |
| broadcast | a column        |                  | The column, repeated to the node's width                          |
| detach    | value           |                  | The value, through which no gradient flows                        |
| custom    | value, *inputs  | `CustomGradient` | The value, with the gradient of a `torch.autograd.Function`       |
| cotangent |                 |                  | In a `CustomGradient`, the gradient that arrives                  |

The other operators are those in `POINTWISE`. Each means what torch's function of that name means, in its gradient and
for NaN, infinity and ties. `to_float` turns a boolean into 0 or 1, and arithmetic takes no booleans. At a tie,
`clamp_min` and `clamp_max` give the gradient to the value and none to the bound, which not every torch does. A
`constant` divisor is a Python number, by whose reciprocal torch multiplies on a GPU.

In a step *with axes*, a value is a tensor of any rank, which may also be of int64. Its width is 0, and its axes follow
from those of the states, inputs and parameters. The arguments of a pointwise operator have the same axes, or are
numbers. A product has one gate. In place of `moments`, `row_sum` and `broadcast` there are these:

| `op`    | `args` | `attr`    | Value                                                                  |
|---------|--------|-----------|------------------------------------------------------------------------|
| expand  | value  | `Along`   | The value, repeated along further axes                                 |
| sum     | value  | `Along`   | The sum over some axes                                                 |
| max     | value  | `Along`   | The maximum over some axes, which has no gradient                      |
| permute | value  | `Permute` | The value, with its axes in another order                              |
| window  | value  | `Window`  | Evenly spaced elements along some axes, and zeros beyond their ends    |
| arange  |        | `Axis`    | The positions along an axis, as integers                               |
| integer |        | int       | A whole number                                                         |
| index   | value  | int       | The integers, which must be at least 0 and less than that              |

Integers go through `where`, the comparisons, `to_float` and the operators in `INTEGER`. A divisor is positive, and
a dividend of `int_div` is a multiple of it.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, NamedTuple, TypeVar

Vertex = TypeVar("Vertex")

ARITHMETIC = {
    1: "neg abs sign floor ceil round exp exp2 expm1 log log2 log10 log1p sqrt rsqrt sin cos tan sinh cosh atan erf "
    "sigmoid tanh relu to_float",
    2: "add sub mul div pow maximum minimum clamp_min clamp_max",
    3: "where",
}
PREDICATES = {1: "logical_not", 2: "eq ne lt le gt ge logical_and logical_or logical_xor"}
POINTWISE = {op: arity for table in (ARITHMETIC, PREDICATES) for arity, ops in table.items() for op in ops.split()}
INTEGER = ("to_int", "int_add", "int_sub", "int_mul", "int_mod", "int_div")
ACROSS_AXES = ("expand", "sum", "max", "permute", "window")


@dataclass(frozen=True, eq=False)
class Node:
    """One value. Nodes are compared by identity; the back end merges those that compute the same."""

    op: str
    args: tuple[Node, ...] = ()
    attr: Any = None
    width: int = 0
    is_bool: bool = False


class Axis(NamedTuple):
    """Axes of one `group` run side by side in some operator, and so have the same size."""

    size: int
    group: int


Axes = tuple[Axis, ...]


class Along(NamedTuple):
    """The axes of a tensor, and the positions of those that its sum lacks."""

    axes: Axes
    dims: tuple[int, ...]

    @property
    def rest(self) -> Axes:
        return tuple(axis for dim, axis in enumerate(self.axes) if dim not in self.dims)


class Permute(NamedTuple):
    axes: Axes  # of the argument
    dims: tuple[int, ...]  # the position among those of each of the result's

    @property
    def inverse(self) -> Permute:
        axes = tuple(self.axes[dim] for dim in self.dims)
        return Permute(axes, tuple(map(self.dims.index, range(len(axes)))))


class Window(NamedTuple):
    """The argument has the axes (*outer, *source, *inner), and the result has `target` in the place of `source`.

    Counting along each as along one axis, element j of the result is element start + step * j of the argument. If the
    window `scatters`, element j of the argument becomes element start + step * j of the result.
    """

    outer: Axes
    source: Axes
    target: Axes
    inner: Axes
    start: int
    step: int
    scatters: bool = False

    @property
    def transposed(self) -> Window:
        return self._replace(source=self.target, target=self.source, scatters=not self.scatters)


class CustomGradient(NamedTuple):
    """The gradient of each input of a `custom` node, or None, as a graph over `cotangent` and the step's own values."""

    cotangent: Node
    gradients: tuple[Node | None, ...]


class Input(NamedTuple):
    """A sequence [T, B, blocks * width], or [T, B, 1] if its width is 0."""

    width: int
    blocks: int = 1
    is_bool: bool = False


class Param(NamedTuple):
    """A tensor [blocks * width], or [B, blocks * width] if it is `batched`. One of width 0 is always [B, 1]."""

    width: int
    blocks: int = 1
    batched: bool = False
    is_bool: bool = False


class Weight(NamedTuple):
    """The matrix [gates * width, operand_width / heads] of one `matmul` node. Row g * width + j gives unit j of gate g.

    With several heads the matrix is block-diagonal: both widths are cut into `heads` equal parts, and a unit reads only
    its own part of the operand.
    """

    operand_width: int
    width: int
    gates: int
    heads: int = 1


@dataclass(frozen=True, eq=False)
class Step:
    """One time step. States and outputs are floating-point values of a width that is not 0."""

    inputs: tuple[Input, ...]
    params: tuple[Param, ...]
    weights: tuple[Weight, ...]
    new_states: tuple[Node, ...]  # state i is [B, new_states[i].width]
    outputs: tuple[Node, ...]  # each becomes a sequence [T, B, width]


def constant(value: float | bool) -> Node:
    return Node("constant", attr=value if isinstance(value, bool) else float(value), is_bool=isinstance(value, bool))


def pointwise(op: str, *operands: Node | float) -> Node:
    """Applies one of `POINTWISE` to values that have the same width, or are columns or numbers."""
    args = tuple(operand if isinstance(operand, Node) else constant(operand) for operand in operands)
    widths = {arg.width for arg in args} - {0}
    if len(args) != POINTWISE[op] or len(widths) > 1:
        raise ValueError(f"{op} cannot take values of widths {[arg.width for arg in args]}")
    is_bool = op in PREDICATES.get(len(args), "").split() or (op == "where" and args[1].is_bool)
    return Node(op, args, None, max(widths, default=0), is_bool)


def topological_order(
    results: Iterable[Vertex],
    known: Container[Vertex] = (),
    reads: Callable[[Vertex], Sequence[Vertex]] = attrgetter("args"),
) -> list[Vertex]:
    """The nodes that the results depend on, each after those that it `reads`. The search stops at `known` nodes."""
    order: list[Vertex] = []
    seen: set[Vertex] = set()
    stack = [(node, False) for node in reversed(list(results))]
    while stack:
        node, arguments_done = stack.pop()
        if arguments_done:
            order.append(node)
        elif node not in seen and node not in known:
            seen.add(node)
            stack += [(node, True), *((arg, False) for arg in reversed(reads(node)))]
    return order
