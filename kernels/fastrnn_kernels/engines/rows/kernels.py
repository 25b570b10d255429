"""Writes the two kernels of a step. Each takes `count` steps, and loads what a step reads ahead of that step.

The first of those steps has the row `first_time` in the sequences, and `first_slot` in what is saved. The forward
kernel writes the outputs only if it `writes`, and saves only if it `saves`, so that one kernel serves every call.
"""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import torch

from ...compiler import ir
from ...compiler.backend import schedule
from ...compiler.frontend.axes.lower import contiguous_strides
from ...compiler.ir import Node
from ...sizes import KB
from .exchange_source import ExchangeSource
from .memory import Memory, Place
from .passes import Gradients
from .source import Source
from .work import ACROSS_THREADS

NUMBERS = {"forward": ["first_time", "first_slot", "count", "writes", "saves"]}
NUMBERS["backward"] = NUMBERS["forward"][:3]
# Against one step in registers, four stages made a delta rule 1.4 times as fast.
MAX_STAGES, MAX_STAGED_BYTES = 4, 48 * KB
MAX_STAGED_LOADS = 16  # With the 24 of a Kalman filter's gradient, Triton takes several times as long to compile.
MAX_TERMS = 32


class KernelSource(NamedTuple):
    name: str
    tensors: list[str]  # its first arguments, which the `NUMBERS` follow
    text: str
    product_programs: int = 0  # which follow the row programs in the grid
    mail_words: int = 0
    narrow: tuple[str, ...] = ()  # the tensors of which a thread should load one element at a time


def forward_kernel(memory: Memory, reverse: bool) -> KernelSource:
    passes, lowered, kernel = memory.passes, memory.passes.lowered, _Kernel(memory, memory.passes.forward)
    kernel.load_fixed(passes.forward)
    states = {node.attr: node for node in passes.forward if node.op == "state"}
    for n, (axes, state) in enumerate(zip(lowered.states, passes.step.states, strict=True)):
        kernel.add(f"state{n} = {kernel.load(memory.whole(f'state_{n}', axes), passes.computed_in(state.dtype))}")
    kernel.names |= {node: f"state{n}" for n, node in states.items()}
    streamed = {node: memory.inputs[node.attr[0]] for node in passes.forward if node.op == "input"}
    kernel.start_loop(streamed, time_sign="-" if reverse else "+", slot_sign="+")

    outputs = [memory.whole(f"output_{n}", axes, "time") for n, axes in enumerate(lowered.outputs)]
    saved = {place: node for node, place in memory.saved.items()}
    saved |= {memory.operands[index]: node for index, node in passes.operands.items()}
    stores = [(node, place, "writes") for node, place in zip(passes.outputs, outputs, strict=True)]
    kernel.compute(passes.forward, stores + [(node, place, "saves") for place, node in saved.items()])
    kernel.end_loop({f"state{n}": kernel.tile(new, lowered.states[n]) for n, new in enumerate(passes.new_states)})
    for n, axes in enumerate(lowered.states):
        kernel.store(memory.whole(f"last_state_{n}", axes), f"state{n}")
    return kernel.finished("forward")


def backward_kernel(memory: Memory, reverse: bool, gradients: Gradients, used: Collection[int]) -> KernelSource:
    """Only the `used` outputs have gradients."""
    terms = [(term, f"d_param{n}") for n, d in gradients.params.items() for term in _terms(d, memory)]
    results = [*gradients._replace(params={}).nodes, *(term for term, _ in terms)]
    nodes = ir.topological_order(results, memory.saved)
    lowered, kernel = memory.passes.lowered, _Kernel(memory, nodes)
    kernel.load_fixed(nodes)
    carried = {f"d_state{n}": place for n, place in memory.d_states.items()}
    carried |= {f"d_param{n}": place for n, place in memory.d_params.items()}
    for name, place in carried.items():
        kernel.add(f"{name} = {kernel.load(place, torch.float32)}")
    streamed = memory.saved | {node: memory.inputs[node.attr[0]] for node in nodes if node.op == "input"}
    for node in nodes:
        if node.op == "d_output" and node.attr in used:
            streamed[node] = memory.whole(f"d_output_{node.attr}", lowered.outputs[node.attr], "time")
        elif node.op == "d_state" and node.attr in gradients.states:
            kernel.names[node] = f"d_state{node.attr}"
        elif node.op in ("d_output", "d_state"):
            kernel.names[node] = kernel.assign("zero", f"tl.zeros({kernel.shape(kernel.types[node].axes)}, tl.float32)")
    kernel.start_loop(streamed, time_sign="+" if reverse else "-", slot_sign="-")
    kernel.add("step = (count - 1 - n).to(tl.int64)")

    stores = [(node, memory.d_inputs[n], "") for n, node in gradients.inputs.items()]
    stores += [(node, memory.d_products[n], "") for n, node in gradients.products.items()]
    # The other nodes are values of the forward pass. Each is computed just before its first use, which saves registers.
    with_a_gradient = schedule.dependents(results, [x for x in nodes if x.op in ("d_state", "d_output")], memory.saved)
    kernel.compute(nodes if kernel.exchange else list(with_a_gradient), stores, terms)
    kernel.end_loop({f"d_state{n}": kernel.tile(d, lowered.states[n]) for n, d in gradients.states.items()})
    for name, place in carried.items():
        kernel.store(place, name)
    return kernel.finished("backward")


def _terms(d: Node, memory: Memory) -> list[Node]:
    """Adding each term straight to a parameter's sum over time saves the registers for the step's own sum."""
    terms, pending, elements = list[Node](), [d], memory.tiling.elements
    while pending:
        node = pending.pop()
        adds_nothing = node.op == "sum" and elements(node.attr.axes) == elements(node.attr.rest)
        if (adds_nothing or node.op == "add") and len(terms) + len(pending) < MAX_TERMS:
            pending += node.args
        else:
            terms.append(node)
    return terms


class _Kernel(Source):
    def __init__(self, memory: Memory, nodes: Sequence[Node]) -> None:
        super().__init__(memory)
        self.exchange = ExchangeSource(self, nodes, self.tiling.room) if self.tiling.room else None

    def load_fixed(self, nodes: Iterable[Node]) -> None:
        """The parameters and the matrices. The forward kernel gets each matrix transposed, so that in both passes
        neighbouring threads make neighbouring results, and sum within themselves."""
        tiles: dict[Place, str] = {}
        for node in nodes:
            if node.op == "param":
                loaded = self.load(self.memory.params[node.attr[0]], self.types[node].dtype)
                self.names[node] = self.assign("param", loaded)
            elif node.op in ("matmul", "matmul_grad"):
                matrix, _, summed, columns, _ = product = self.memory.passes.lowered.products[node.attr]
                if product.is_lookup or (self.exchange and node in self.exchange.large.products):
                    continue
                name, axes = self.memory.names[matrix], (columns, summed)
                name, axes = (f"transposed_{name}", axes[::-1]) if node.op == "matmul" else (name, axes)
                # Two products may group the same matrix's elements into other axes.
                place = Place(name, axes[0] + axes[1], contiguous_strides(axes[0] + axes[1]))
                if place not in tiles:
                    shape = list(map(self.tiling.elements, axes))
                    tiles[place] = self.assign("matrix", f"tl.reshape({self.load(place, torch.float32)}, {shape})")
                self.matrices[node.op, node.attr] = tiles[place]

    def start_loop(self, streamed: dict[Node, Place], time_sign: str, slot_sign: str) -> None:
        def set_clocks(prefix: str, n: str) -> None:
            self.add(f"{prefix}time = (first_time {time_sign} {n}).to(tl.int64)")
            self.add(f"{prefix}slot = (first_slot {slot_sign} {n}).to(tl.int64)")

        def load_ahead(n: str) -> None:
            set_clocks("next_", n)
            for number, (node, place) in enumerate(streamed.items()):
                self.add(f"next{number} = {self.load(place, None, node.op == 'd_output', 'next_')}")

        if stages := self._stages(streamed.values()):
            self.add(f"for n in tl.range(count, num_stages={stages}):")
            self.indent *= 2
            set_clocks("", "n")
            self.streamed = streamed
            return
        load_ahead("0")
        self.add("for n in range(count):")
        self.indent *= 2
        for number, node in enumerate(streamed):
            self.names[node] = self.assign("loaded", self.converted(f"next{number}", self.types[node].dtype))
        load_ahead("tl.minimum(n + 1, count - 1)")
        set_clocks("", "n")

    def _stages(self, places: Collection[Place]) -> int:
        """How many steps' loads Triton keeps in flight, through shared memory. It is 0 where it cannot: in a loop that
        polls, or whose addresses depend on the state."""
        if self.exchange or any(product.is_lookup for product in self.memory.passes.lowered.products):
            return 0
        if len(places) > MAX_STAGED_LOADS:
            return 0
        step_bytes = 4 * sum(self.tiling.elements(place.axes) for place in places)
        return min(MAX_STAGES, 1 + MAX_STAGED_BYTES // max(step_bytes, 1))

    def compute(
        self, nodes: Sequence[Node], stores: Iterable[tuple[Node, Place, str]], terms: Iterable[tuple[Node, str]] = ()
    ) -> None:
        """Takes the nodes in stages: all that follow from one exchange among the threads come before the next exchange.
        A value is stored, or added to the sum that `terms` names, as soon as it is known."""
        stages, waiting = dict[Node, int](), defaultdict(list)
        for node in nodes:
            stages[node] = max((stages.get(arg, 0) for arg in node.args), default=0) + (node.op in ACROSS_THREADS)
        for node, place, condition in stores:
            waiting[node].append(functools.partial(self.store, place, condition=condition))
        for node, total in terms:
            waiting[node].append(functools.partial(self._accumulate, total))
        ordered = sorted(stages, key=stages.__getitem__)
        for node in itertools.chain(self.exchange.interleave(ordered) if self.exchange else ordered, [*waiting]):
            if node.op != "constant":
                self.value(node)
            for use in waiting.pop(node, ()):
                use(self.value(node))

    def _accumulate(self, total: str, term: str) -> None:
        self.add(f"{total} += {term}")

    def end_loop(self, carried: dict[str, str]) -> None:
        if carried:
            self.add(f"{', '.join(carried)} = {', '.join(carried.values())}")
        self.indent = "    "

    def finished(self, name: str) -> KernelSource:
        lines = self.exchange.around(self.lines) if self.exchange else self.lines
        header = f"def {name}({', '.join([*self.tensors, *NUMBERS[name]])}):"
        sizes = (self.exchange.programs, self.exchange.mail_words, self.exchange.narrow) if self.exchange else ()
        return KernelSource(name, list(self.tensors), "\n".join([header, *lines]) + "\n", *sizes)
