"""Where gradients flow in a chain. The kernels compute every gradient, but autograd would skip some of them.

A result that depends on nothing trained does not require a gradient. An argument that no used result depends on gets
None, where an optimiser would act on zeros. And a step that no used result depends on adds nothing to a weight's
gradient, even if its operand is NaN.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from . import ir
from .program import Chain, GeneralRecurrence, Name, Packed, Projection, Recurrence

LONG = 9  # sequences of this many steps and more are treated alike

Leaf = tuple[str, int, int]  # of a step: its kind, such as "state" or "matmul", its index, and its block or gate


class Window(NamedTuple):
    """Steps, counted from the last one, which is 0. A `stop` of None reaches the first."""

    start: int = 0
    stop: int | None = None


def steps_of(T: int) -> int:
    """A symbolic T counts as long, since a choice that depends on it would have torch.compile compile again."""
    return min(T, LONG) if type(T) is int else LONG


@functools.lru_cache(maxsize=4096)
def constant_results(chain: Chain, trained: tuple[bool, ...], steps: int) -> list[int]:
    """The positions of the results that depend on no `trained` argument."""
    names = set(itertools.compress(chain.arguments, trained))
    return [n for n, result in enumerate(chain.results) if names.isdisjoint(_reached(chain, {result}, steps))]


@functools.lru_cache(maxsize=4096)
def live_arguments(chain: Chain, trained: tuple[bool, ...], used: tuple[bool, ...], steps: int) -> tuple[bool, ...]:
    """For each argument, whether it is trained and a `used` result depends on it."""
    reached = _reached(chain, set(itertools.compress(chain.results, used)), steps)
    return tuple(is_trained and name in reached for name, is_trained in zip(chain.arguments, trained, strict=True))


def live_steps(recurrence: Recurrence, used: Collection[Name], op: str, index: int) -> Window:
    """The steps at which a gradient reaches one of the step's inputs or matmuls."""
    live = [
        n for n, (_, leaves) in enumerate(walk(recurrence, used)[0]) if any(leaf[:2] == (op, index) for leaf in leaves)
    ]
    return Window(live[0], None if live[-1] == LONG - 1 else live[-1] + 1) if live else Window()


def _reached(chain: Chain, results: set[Name], steps: int) -> set[Name]:
    """The names that a gradient reaches from these results."""
    found = set(results)
    for stage in reversed(chain.stages):
        if isinstance(stage, Projection):
            if stage.result in found:
                found.update(stage.operands)
            continue
        by_step, first_states = walk(stage, found, steps)
        leaves = set[Leaf]().union(*(leaves for _, leaves in by_step))
        if isinstance(stage, GeneralRecurrence):
            found.update(stage.operands[index - len(stage.last_states)] for index in first_states)
            found.update(stage.operands[index] for op, index, _ in leaves if op == "argument")
            continue
        found.update(stage.first_states[index] for index in first_states)
        for op, index, gate in leaves:
            if op == "matmul":
                found.add(_piece(stage.matrices[index], gate))
            elif op == "param":
                found.add(stage.params[index])
            elif op == "input":
                found.add(stage.inputs[index])
                if projection := chain.projections.get(stage.inputs[index]):
                    found.add(_piece(projection.weight, gate))
    return found


def _piece(matrix: Name, gate: int) -> Name:
    if not isinstance(matrix, Packed):
        return matrix
    return [piece for piece, gates in zip(matrix.pieces, matrix.gates, strict=True) for _ in range(gates)][gate]


def walk(
    stage: Recurrence | GeneralRecurrence, used: Collection[Name], steps: int = LONG
) -> tuple[list[tuple[set[int], set[Leaf]]], set[int]]:
    """Goes back in time. Returns for each step the new states that have a gradient and the leaves that it reaches, and
    then the first states that it reaches.

    In a long sequence, the last entry stands for all earlier steps. With lengths, a row may skip any step.
    """
    step: Any = stage.step
    leaves_of = functools.partial(_general_leaves, step) if isinstance(stage, GeneralRecurrence) else _leaves
    may_skip = isinstance(stage, Recurrence) and stage.lengths is not None  # a general step says so itself
    from_outputs = leaves_of([node for node, name in zip(step.outputs, stage.outputs, strict=True) if name in used])
    from_states = [leaves_of([node]) for node in step.new_states]
    states = {index for index, name in enumerate(stage.last_states) if name in used}
    by_step: list[tuple[set[int], set[Leaf]]] = []
    while len(by_step) < steps:
        leaves = from_outputs.union(*(from_states[index] for index in states))
        entering = {index for op, index, _ in leaves if op == "state"}
        if len(by_step) == LONG - 1 and not entering <= states:
            states = states | entering
        else:
            by_step.append((states, leaves))
            states = entering | states if may_skip else entering
    return by_step, states


def _general_leaves(step: Any, results: Iterable[Any]) -> set[Leaf]:
    reached = step.reached(results)
    states = {("state", index, 0) for index, value in enumerate(step.states) if value in reached}
    others = step.arguments[: -len(step.states)]
    return states | {("argument", index, 0) for index, value in enumerate(others) if value in reached}


def reached_nodes(results: Iterable[ir.Node]) -> set[ir.Node]:
    """What a gradient reaches from the results within one step."""
    found, stack = set(), list(results)
    while stack:
        if (node := stack.pop()) not in found and node.op != "detach" and not node.is_bool:
            found.add(node)
            stack += node.args[1:] if node.op == "custom" else node.args
    return found


def _leaves(results: Iterable[ir.Node]) -> set[Leaf]:
    found: set[Leaf] = set()
    for node in reached_nodes(results):
        if node.op == "state":
            found.add(("state", node.attr, 0))
        elif node.op in ("input", "param"):
            found.add((node.op, node.attr[0], node.attr[1]))
        elif node.op == "item" and node.args[0].op == "matmul":
            found.add(("matmul", node.args[0].attr, node.attr))
    return found
