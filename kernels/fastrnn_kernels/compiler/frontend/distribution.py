"""Loop distribution: cuts a step into recurrences, so that what lies between them can run for all steps at once.

Draw an edge from each new state back to the state that enters. Each strongly connected component that holds a state
has to run step by step, and nothing else does. Every value gets a *level*. An even level is a loop over time, and an
odd one is the work for all steps that follows it. Cheap work stays in a loop, where it costs no pass over a sequence,
so components with nothing costly between them share a loop.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping
from typing import NamedTuple

from . import axes
from .aten import graph, rows
from .aten.graph import Graph, Kind, Value
from .aten.rewriting import split_product, with_operands
from .lowering import pointwise

# Only components of one group share a loop. These two groups are the default one, and that of the general engine.
SHARED, GENERAL = "shared", "general"
PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", "convolution")

Place = tuple[int, Hashable]  # the level, and in a loop the group


class Rows(NamedTuple):
    """The group of one component that is for the rows engine."""

    first_state: int


class Loop(NamedTuple):
    """One recurrence. In its values, those of earlier loops are sequences like any other."""

    group: Hashable
    components: list[frozenset[int]]  # the indices of its states
    indices: list[int]
    states: list[Value]
    new_states: list[Value]
    stored: dict[Value, Value]  # its outputs, each with the argument that stands for its sequence afterwards


def distribute(step: Graph, groups: Mapping[int, Hashable], ragged: bool) -> tuple[list[Loop], list[Value]]:
    """The loops in their order, and the step's outputs. `groups` has the group of each state, by its index."""
    B = step.states[0].shape[0] if step.states[0].shape else 0
    step = _with_products_split(step, groups)
    values, cycles = _recurrent_values(step), _cycles(step)
    inside: Collection[Value] = ()
    if ragged and (mixing := [value for value in values if value.args and rows.may_mix_rows(value, B)]):
        # What mixes rows sees the padded ones too, and so must see them exactly as the loop has them.
        inside = set(graph.ancestors([*mixing, *step.new_states]))
        cycles = [{value for value in values if value in inside or value in step.states}]
        cycles += [{value} for value in values if value not in cycles[0]]
    places = _places(step, cycles, groups)

    loops = {place: Loop(place[1], [], [], [], [], {}) for place in sorted(set(places.values()), key=_order)}
    copies: dict[Value, Value] = {}

    def seen_from(place: Place | None, value: Value) -> Value:
        if value.kind != Kind.RECURRENT or places[value] == place or places[value][0] % 2:
            return copies.get(value, value)
        source = value if ragged else rows.with_batch_in_front(value, B)
        if source is not value and places.get(source) == places[value]:
            return with_operands(value, lambda operand: seen_from(place, operand))
        stand_in = graph.argument(value, Kind.SEQUENCE, value.differentiable)
        return loops[places[value]].stored.setdefault(copies[value], stand_in)

    for value in values:
        copies[value] = with_operands(value, lambda operand: seen_from(places[value], operand))  # noqa: B023
    for cycle in cycles:
        if indices := [index for index, state in enumerate(step.states) if state in cycle]:
            loops[places[step.states[indices[0]]]].components.append(frozenset(indices))
    for index, (state, new) in enumerate(zip(step.states, step.new_states, strict=True)):
        loop = loops[places[state]]
        loop.indices.append(index)
        loop.states.append(state)
        loop.new_states.append(seen_from(places[state], new))
    outputs = [seen_from(None, output) for output in step.outputs]
    return [loop for loop in loops.values() if loop.states], outputs


def _takes_any_rank(group: Hashable) -> bool:
    return group == GENERAL or isinstance(group, Rows)


def _order(place: Place) -> tuple[int, str]:
    return place[0], str(place[1])


def _recurrent_values(step: Graph) -> list[Value]:
    values = graph.ancestors([*step.states, *step.outputs, *step.new_states])
    return [value for value in values if value.kind == Kind.RECURRENT]


def _cycles(step: Graph) -> list[set[Value]]:
    """The strongly connected components, each after those that it reads. Most are a single value."""
    import networkx  # type: ignore[import-untyped]  # here, because importing it is slow

    edges = networkx.DiGraph()
    edges.add_nodes_from(values := _recurrent_values(step))
    edges.add_edges_from((operand, value) for value in values for operand in value.operands if operand in edges)
    edges.add_edges_from(pair for pair in zip(step.new_states, step.states, strict=True) if pair[0] in edges)
    components = networkx.condensation(edges)
    return [components.nodes[component]["members"] for component in networkx.topological_sort(components)]


def _with_products_split(step: Graph, groups: Mapping[int, Hashable]) -> Graph:
    """Takes out of each product on a cycle the part of its operand that is not on that cycle.

    The kernels' lowering does so by itself for the input's part.
    """
    cycle_of = {value: cycle for cycle in _cycles(step) for value in cycle}
    states = [state for index, state in enumerate(step.states) if _takes_any_rank(groups[index])]
    general = {value for state in states for value in cycle_of[state]}
    copies: dict[Value, Value] = {}
    originals: dict[Value, Value] = {}

    def is_early(product: Value, part: Value) -> bool:
        return product in general if part.kind != Kind.RECURRENT else originals[part] not in cycle_of[product]

    for value in _recurrent_values(step):
        copy = with_operands(value, lambda operand: copies.get(operand, operand))
        if len(cycle_of[value]) > 1:
            copy = split_product(copy, lambda part: is_early(value, part))  # noqa: B023
        copies[value], originals[copy] = copy, value
    outputs, new_states = ([copies.get(value, value) for value in group] for group in (step.outputs, step.new_states))
    return step._replace(outputs=outputs, new_states=new_states)


def _places(step: Graph, cycles: list[set[Value]], groups: Mapping[int, Hashable]) -> dict[Value, Place]:
    places: dict[Value, Place] = {}
    new_state_of = dict(zip(step.states, step.new_states, strict=True))
    fed = defaultdict[Value, set[Hashable]](set)  # the groups whose new states need each value
    for index, new in enumerate(step.new_states):
        for value in graph.ancestors([new]):
            fed[value].add(groups[index])

    def joins(value: Value, group: Hashable) -> bool:
        """What grows on its way to another loop is left to that one, so that the sequence between them is small."""
        is_item = value.op == "getitem"  # which stays with its call
        grows = not is_item and all(x.numel < value.numel for x in value.operands if x.kind == Kind.RECURRENT)
        return _is_cheap(value, group) and not (grows and fed[value] and group not in fed[value])

    for cycle in cycles:
        read = [operand for value in cycle for operand in (*value.operands, new_state_of.get(value))]
        earlier = {places[value] for value in read if value in places}
        level = max((level for level, _ in earlier), default=-1)
        latest = {place for place in earlier if place[0] == level}
        loop = next(iter(latest)) if level % 2 == 0 and len(latest) == 1 else None  # the one that it could join
        if own := {groups[index] for index, state in enumerate(step.states) if state in cycle}:
            group = GENERAL if GENERAL in own else own.pop() if len(own) == 1 else SHARED
            place = loop if loop and loop[1] == group else ((level | 1) + 1, group)
        else:
            place = loop if loop and joins(next(iter(cycle)), loop[1]) else (level | 1, None)
        places |= dict.fromkeys(cycle, place)
    return places


def _is_cheap(value: Value, group: Hashable) -> bool:
    """The general engine can compute anything, and keeps all but what is faster as one large product."""
    if isinstance(group, Rows) and not (axes.has_rule(value) and not rows.reduces_first_axis(value)):
        return False
    if _takes_any_rank(group):
        return value.name not in PRODUCTS or all(x.kind != Kind.FIXED for x in value.operands[-2:])
    return value.op in (*graph.VIEWS, "cat", "custom", "getitem") or pointwise.has_rule(value)
