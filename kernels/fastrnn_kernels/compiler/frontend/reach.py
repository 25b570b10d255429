"""Which values autograd reaches from each result of the loop, at each step.

`compiler/liveness.py` answers that for one chain and for parts of tensors. Autograd knows only whole tensors, and a
result may reach an earlier recurrence at some steps alone, as that of a delay line does.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence

from ... import _compat
from .aten import graph
from .aten.graph import Graph, Kind, Value
from .distribution import Loop
from .refusal import Refusal


class Reach:
    """Results are numbered: the outputs, and then the last states.

    In a `ragged` batch, a row may skip a step and keep its state. `links` has the value for which each stand-in stands.
    """

    def __init__(self, step: Graph, ragged: bool = False, links: Mapping[Value, Value] | None = None) -> None:
        self._step = step
        self._within_step = [reached_from([y], links or {}) for y in step.outputs]
        for new, old in zip(step.new_states, step.states, strict=True):
            self._within_step.append(reached_from([new, old] if ragged else [new], links or {}))
        self.results = range(len(self._within_step))
        self.by_step = [self._walk(result) for result in self.results]
        self._settled = max((len(steps) for steps, _ in self.by_step), default=0)
        self._period = math.lcm(*(len(steps) - repeat for steps, repeat in self.by_step))

    def shortest_like(self, T: int) -> int:
        """A small number of steps in which each result reaches the same arguments as in T."""
        return min(T, self._settled + (T - self._settled) % self._period)

    def _walk(self, result: int) -> tuple[list[set[Value]], int]:
        """The values that it reaches at each step, going back from the last one. The steps before those repeat the
        list from the position that is returned with it."""
        outputs, live = len(self._step.outputs), {result}
        seen: list[set[int]] = []
        found: list[set[Value]] = []
        while live not in seen:
            seen.append(live)
            found.append(set[Value]().union(*(self._within_step[n] for n in live)))
            live = {outputs + n for n, state in enumerate(self._step.states) if state in found[-1]}
            live |= {result} if result < outputs else set()
        return found, seen.index(live)

    def arguments(self, result: int, T: int | None) -> set[Value]:
        """The inputs, first states and captured tensors that it reaches in T steps, or in any number of them."""
        steps, repeat = self.by_step[result]
        anywhere = first = set[Value]().union(*steps[:T])
        if T is not None:
            first = steps[T - 1 if T <= repeat else repeat + (T - 1 - repeat) % (len(steps) - repeat)]
        step = self._step
        return anywhere.intersection([*step.inputs, *step.captured]) | first.intersection(step.states)


def idling(loops: Sequence[Loop], outputs: list[Value]) -> set[Value]:
    """The values of a cut step that one of its results reaches at some steps, and not at others."""
    states = [state for loop in loops for state in loop.states]
    new_states = [new for loop in loops for new in loop.new_states]
    links = {stand_in: value for loop in loops for value, stand_in in loop.stored.items()}
    reach = Reach(Graph([], states, [], outputs, new_states), links=links)
    uneven = (set.union(*steps) - set.intersection(*steps) for steps, _ in reach.by_step)
    return {value for values in uneven for value in values if value.kind != Kind.FIXED}


def reached_from(results: Iterable[Value], links: Mapping[Value, Value]) -> set[Value]:
    found, pending = set(), list(results)
    while pending:
        if (value := pending.pop()).differentiable and value not in found:
            found.add(value)
            pending += value.args[1] if value.op == "custom" else value.operands
            pending += [links[value]] if value in links else []
    return found


def refuse_sparse_gradients(step: Graph) -> None:
    """A sparse gradient lists the rows that were read, and an optimiser moves just those."""
    reach = Reach(step)
    for value in _sparse(graph.ancestors([*step.outputs, *step.new_states])):
        for steps, _ in reach.by_step:
            is_reached = [value in values for values in steps]
            if any(is_reached) and value.kind == Kind.RECURRENT:
                raise Refusal(f"{value.name} with a sparse gradient depends on the state", value.line)
            if any(is_reached) and not all(is_reached):
                raise Refusal(
                    f"{value.name} has a sparse gradient, which a result reaches at some steps only", value.line
                )


def _sparse(values: Iterable[Value]) -> Iterable[Value]:
    for value in values:
        if value.kind != Kind.FIXED and not isinstance(value.op, str):
            given = _compat.dynamo.named_arguments(value.op, value.args, value.kwargs)
            if given.get("sparse") or given.get("sparse_grad"):
                yield value
