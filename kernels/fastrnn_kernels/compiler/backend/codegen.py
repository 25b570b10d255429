"""Writes a step and its gradient as the five Triton functions that the loops in device/loops.py call.

    first_operands(inputs, states, params, tile) -> operands
    step(inputs, products, states, params, tile, at, S) -> new states, outputs, stored values
    recompute(saved, params, tile) -> residuals
    gradient(residuals, d_outputs, d_states, params, tile, at, S) -> carried, gradients, terms
    finish(carried, params, tile, at, S) -> d_states, gradients, terms

Each argument and result is a tuple of tiles, in the order of one of the layout's tables. `tile`, `at` and `S` are only
passed on. The loop computes the first stage's products itself, so that it can publish their operands a step early.
Likewise `gradient` ends once it has started its last products, and `finish` waits for them.

A step without exchanges has two more, each only if it exists. They are the linear parts that affine.py finds. They take
and return states in fp64, and have the same factors as the step.

    linear_step(inputs, states, params, tile) -> new states
    linear_gradient(residuals, d_states, params, tile) -> d_states

With them comes `compose`, which is that of device/affine_maps.py with the flat arguments that a scan in Triton gives.
"""

from __future__ import annotations

import linecache
import math
import struct
from collections import ChainMap, Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from types import ModuleType
from typing import Any, NamedTuple

from ..._compat.triton import INTERPRETED, jit, tl
from .. import ir
from ..ir import Node
from . import affine, schedule
from .gradient import Graph
from .layout import Layout, Slot

FUNCTIONS = ("first_operands", "step", "recompute", "gradient", "finish", "linear_step", "linear_gradient", "compose")

_INFIX = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_INFIX |= {"logical_and": "&", "logical_or": "|", "logical_xor": "^"}
_TAKE_NUMBERS = {*_INFIX, "add", "sub", "mul", "div", "where"}
_LIBDEVICE = "floor ceil exp exp2 expm1 log log2 log10 log1p sin cos tan sinh cosh atan erf"

# Torch's arithmetic. An operator that is not here is the function of its name in device/math.py.
_TEMPLATES = {op: f"{{0}} {symbol} {{1}}" for op, symbol in _INFIX.items()}
_TEMPLATES |= {op: f"math.libdevice.{op}({{all}})" for op in _LIBDEVICE.split()}
_TEMPLATES |= {
    "abs": "tl.abs({0})",
    "broadcast": "{0}",
    "clamp_max": "math.minimum({all})",
    "clamp_min": "math.maximum({all})",
    "div": "tl.div_rn({all})",
    "logical_not": "{0} == 0",
    "neg": "{0} * -1.0",
    "round": "math.libdevice.rint({0})",
    "rsqrt": "tl.rsqrt({0})",
    "sqrt": "tl.sqrt_rn({0})",
    "to_float": "{0}.to(tl.float32)",
    "where": "tl.where({all})",
}
# Nothing in a built-in cell depends on the last bit, so the compiler may contract its arithmetic to FMAs.
_CONTRACTED = _TEMPLATES | {"add": "{0} + {1}", "sub": "{0} - {1}", "mul": "{0} * {1}"}
_BUILT_IN_TEMPLATES = _CONTRACTED | {"sigmoid": "math.flushed_sigmoid({0})"}
_BUILT_IN_16_BIT_TEMPLATES = _BUILT_IN_TEMPLATES | {"tanh": "math.short_tanh({0})"}
_FP64_TEMPLATES = _CONTRACTED | {"div": "{0} / {1}"}
_SMALLEST_NORMAL, _LARGEST = struct.unpack("2f", struct.pack("2I", 0x00800000, 0x7F7FFFFF))


class Code(NamedTuple):
    source: str
    forward_stages: tuple[tuple[int, ...], ...]  # the products of each stage; the loop computes the first stage's
    backward_stages: tuple[tuple[int, ...], ...]
    gathers: int  # how many all-gathers of row statistics a step makes, in the pass that makes more
    early_gradients: list[Slot]  # what `gradient` gives; `finish` gives the late ones
    late_gradients: list[Slot]
    early_sums: list[Slot]
    late_sums: list[Slot]


def generate(graph: Graph, layout: Layout) -> Code:
    forward = [*graph.forward, *layout.stored]
    first = schedule.products(next(iter(schedule.stages(forward)), []))
    later = schedule.stages(forward, first)
    backward = [*graph.d_states, *layout.gradients.values(), *layout.sums]
    stages = schedule.stages(backward, layout.residuals)
    last = max((n for n, stage in enumerate(stages) if schedule.products(stage)), default=len(stages))
    late = schedule.dependents(backward, [node for stage in stages[last:] for node in stage], layout.residuals)
    gradients, sums = _split(layout.gradients.items(), late), _split(((s, n) for n, s in layout.sums.items()), late)

    functions = [
        _first_operands(graph, layout, first),
        _step(graph, layout, first, later),
        _recompute(graph, layout),
        *_gradient_and_finish(graph, layout, stages[:last], stages[last:], late, gradients, sums),
    ]
    if not (first or later or stages):
        functions += _linear_parts(graph, layout)
    return Code(
        "\n\n".join(functions),
        (_indices(first), *filter(None, map(_indices, later))),
        tuple(filter(None, map(_indices, stages))),
        max(sum(len(schedule.gathers(stage)) for stage in each) for each in (later, stages)),
        *(list(part) for part in (*gradients, *sums)),
    )


def define(name: str, source: str, *modules: ModuleType) -> dict[str, Any]:
    """Runs generated source. Triton reads a function's source back, which it finds in `linecache` as in a file."""
    imported = {module.__name__.rpartition(".")[2]: module for module in modules}
    file, namespace = f"<{name}>", {"__name__": name, "jit": jit, "tl": tl, **imported}
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    exec(compile(source, file, "exec"), namespace)
    return namespace


Split = tuple[dict[Slot, Node], dict[Slot, Node]]


def _split(stores: Iterable[tuple[Slot, Node]], late: Collection[Node]) -> Split:
    parts: Split = {}, {}
    for slot, node in stores:
        parts[node in late][slot] = node
    return parts


def _indices(stage: Sequence[Node]) -> tuple[int, ...]:
    return tuple(node.attr for node in schedule.products(stage))


def _first_operands(graph: Graph, layout: Layout, first: Sequence[Node]) -> str:
    function = _Function("first_operands(inputs, states, params, tile)", graph, layout)
    function.take("inputs", layout.inputs, loaded=True)
    return function.returning([matmul.args[0] for matmul in first])


def _step(graph: Graph, layout: Layout, first: Sequence[Node], stages: Sequence[Sequence[Node]]) -> str:
    function = _Function("step(inputs, products, states, params, tile, at, S: tl.constexpr)", graph, layout)
    function.take("inputs", layout.inputs, loaded=True)
    function.names |= {matmul: f"products[{n}]" for n, matmul in enumerate(first)}
    for stage in stages:
        function.start(stage)
        function.complete(stage)
    return function.returning(graph.new_states, graph.outputs, layout.stored)


def _recompute(graph: Graph, layout: Layout) -> str:
    function = _Function("recompute(saved, params, tile)", graph, layout)
    function.take("saved", layout.saved, loaded=True)
    return function.returning(layout.residuals)


def _gradient_and_finish(
    graph: Graph,
    layout: Layout,
    early_stages: Sequence[Sequence[Node]],
    late_stages: Sequence[Sequence[Node]],
    late: Collection[Node],
    gradients: Split,
    sums: Split,
) -> tuple[str, str]:
    gradient = _Function("gradient(residuals, d_outputs, d_states, params, tile, at, S: tl.constexpr)", graph, layout)
    gradient.take("residuals", layout.residuals)
    for stage in early_stages:
        gradient.start(stage)
        gradient.complete(stage)
    pending = schedule.products(late_stages[0]) if late_stages else []
    gradient.start(pending)
    read = [*(arg for node in late if node not in pending for arg in node.args), *graph.d_states]
    fixed = schedule.fixed_nodes(read)
    carried = [node for node in dict.fromkeys(read) if node not in late and node not in fixed]
    handles = [f"pending_{node.attr}" for node in pending]

    finish = _Function("finish(carried, params, tile, at, S: tl.constexpr)", graph, layout)
    finish.gathers = gradient.gathers
    finish.take("carried", carried)
    finish.lines += [f"{handle} = carried[{len(carried) + n}]" for n, handle in enumerate(handles)]
    for n, stage in enumerate(late_stages):
        finish.start(stage if n else [])
        finish.complete(stage)
    return (
        gradient.returning([*carried, *handles], gradients[0].values(), sums[0].values()),
        finish.returning(graph.d_states, gradients[1].values(), sums[1].values()),
    )


def _linear_parts(graph: Graph, layout: Layout) -> Iterator[str]:
    if new_states := affine.linear_part(graph.new_states, "state"):
        function = _Function("linear_step(inputs, states, params, tile)", graph, layout)
        function.take("inputs", layout.inputs, loaded=True)
        yield function.returning_fp64(new_states, "state")
    if d_states := affine.linear_part(graph.d_states, "d_state"):
        function = _Function("linear_gradient(residuals, d_states, params, tile)", graph, layout)
        function.take("residuals", layout.residuals)
        yield function.returning_fp64(d_states, "d_state")
    K = len(graph.new_states)
    first, second = (", ".join(f"{name}_{n}" for n in range(K * (K + 1))) for name in ("first", "second"))
    yield f"@jit\ndef compose({first}, {second}):\n    return affine_maps.compose(({first}), ({second}), {K})\n"


class _Function:
    """The source of one function. A value gets its line when it is first asked for."""

    def __init__(self, header: str, graph: Graph, layout: Layout) -> None:
        self.header, self._is_users = header, graph.is_users
        built_in = _BUILT_IN_16_BIT_TEMPLATES if layout.signature.dtype.itemsize == 2 else _BUILT_IN_TEMPLATES
        self._templates = _TEMPLATES if graph.is_users else built_in
        self.lines: list[str] = []
        self.names: dict[Node, str] = {}
        self.gathers = 0
        self._arguments: dict[Node, str] = {}
        self._counts: Counter[str] = Counter()
        self._in_fp64: Collection[Node] = ()
        self.take("params", layout.params, loaded=True)

    def take(self, argument: str, nodes: Iterable[Node], loaded: bool = False) -> None:
        """Says that an argument holds these values. If they are `loaded`, they still have their tensors' dtypes."""
        for n, node in enumerate(nodes):
            conversion = "" if not loaded else " != 0" if node.is_bool else ".to(tl.float32)"
            self._arguments[node] = f"{argument}[{n}]{conversion}"

    def start(self, stage: Sequence[Node]) -> None:
        for node in schedule.products(stage):
            if node.op == "matmul":
                call = f"exchange.publish({self.value(node.args[0])}, True"
            else:
                call = f"exchange.start_matmul_bwd({self._tuple(node.args)}"
            self.lines.append(f"pending_{node.attr} = {call}, tile, at, S.products[{node.attr}])")

    def complete(self, stage: Sequence[Node]) -> None:
        for nodes in schedule.gathers(stage):
            self._gather(nodes)
        for node in schedule.products(stage):
            function = "matmul" if node.op == "matmul" else "finish_matmul_bwd"
            self._assign(node, f"exchange.{function}(pending_{node.attr}, tile, at, S.products[{node.attr}])")

    def value(self, result: Node) -> str:
        """The name of a tensor that holds the value."""
        for node in ir.topological_order([result], ChainMap(self.names, self._arguments)):
            if node not in self.names and (node.op != "constant" or node is result):
                self._assign(node, self._expression(node))
        if result not in self.names:
            self._assign(result, self._arguments[result])
        return self.names[result]

    def returning(self, *groups: Iterable[Node | str]) -> str:
        result = ", ".join([self._tuple(group) for group in groups])
        return "\n    ".join([f"@jit\ndef {self.header}:", *self.lines, f"return {result}"]) + "\n"

    def returning_fp64(self, results: Sequence[Node], variable: str) -> str:
        """For a function that gets the nodes whose op is `variable` in fp64."""
        variables = [node for node in ir.topological_order(results) if node.op == variable]
        self._in_fp64 = schedule.dependents(results, variables)
        return self.returning(results)

    def _tuple(self, items: Iterable[Node | str]) -> str:
        names = [item if isinstance(item, str) else self.value(item) for item in items]
        return f"({', '.join(names)}{',' * (len(names) == 1)})"

    def _assign(self, node: Node, expression: str) -> None:
        stem = node.op
        if node.op == "item":
            stem = "gate" if node.width else ("mean", "variance")[node.attr]
        self.names[node] = f"{stem}_{self._counts[stem]}"
        self._counts[stem] += 1
        self.lines.append(f"{self.names[node]} = {expression}")

    def _expression(self, node: Node) -> str:
        if node.op in ("state", "d_state"):
            return f"{node.op}s[{node.attr}]"
        if node.op == "d_output":
            return f"d_outputs[{node.attr}].to(tl.float32)"
        if node.op == "item":
            return f"{self.names[node.args[0]]}[{node.attr}]"
        if node.op == "constant":
            return f"math.column({literal(node.attr)}, tile)" + " != 0" * node.is_bool
        return pointwise_expression(node, self.value, self._templates, node in self._in_fp64)

    def _gather(self, nodes: Sequence[Node]) -> None:
        where = f"{self.gathers}, tile, at, S"
        self.gathers += 1
        if nodes[0].op == "moments":
            blocks = nodes[0].args
            row = f"{self._tuple(blocks)}, {blocks[0].width}"
            self._assign(nodes[0], f"reductions.moments({row}, {self._is_users}, {where})")
            return
        parts = [
            " + ".join(f"reductions.tile_sum({self.value(block)}, {block.width}, tile, S)" for block in node.args)
            for node in nodes
        ]
        name = f"sums_{self.gathers - 1}"
        self.lines += [f"part_{n} = {part}" for n, part in enumerate(parts)]
        self.lines.append(f"{name} = reductions.row_sums(part_0, part_{len(parts) - 1}, {where})")
        for n, node in enumerate(nodes):
            self._assign(node, f"{name}[{n}]")


def pointwise_expression(
    node: Node, name_of: Callable[[Node], str], templates: dict[str, str] = _TEMPLATES, in_fp64: bool = False
) -> str:
    op, operands = node.op, node.args
    if op == "div" and operands[1].op == "constant" and operands[1].attr and not INTERPRETED:
        # On a GPU, torch divides by a Python number, and takes a mean, by multiplying with the reciprocal.
        op, operands = "mul", (operands[0], ir.constant(1 / operands[1].attr))
    if in_fp64:  # a number becomes a tensor, so that it is rounded to fp32 as in the step
        args = [name_of(x) for x in operands]
        return _FP64_TEMPLATES[op].format(*args, all=", ".join(args))
    # In Gluon a tensor needs a layout, so a number is written as such only beside a tensor.
    takes_numbers = op in _TAKE_NUMBERS and any(x.op != "constant" for x in operands)
    args = [literal(x.attr) if takes_numbers and _is_plain_number(x) else name_of(x) for x in operands]
    return templates.get(op, f"math.{op}({{all}})").format(*args, all=", ".join(args))


def _is_plain_number(node: Node) -> bool:
    """Triton would take a number outside fp32's normal range for an fp64."""
    if node.op != "constant" or node.is_bool:
        return False
    return bool(node.attr == 0 or _SMALLEST_NORMAL <= abs(node.attr) <= _LARGEST)


def literal(number: float) -> str:
    return repr(float(number)) if math.isfinite(number) else f'float("{number}")'
