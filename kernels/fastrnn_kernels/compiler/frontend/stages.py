"""Collects the maps and projections of a scan's program, and keeps neighbouring recurrences free of them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch

from ..program import Map, Name, Projection, Recurrence, Tensors
from . import aliasing
from .aten import graph
from .aten.graph import Kind, Value
from .aten.idling import guarded, keeps_rows_apart, needs_guard
from .aten.linear import as_linear
from .aten.schedule import for_all_steps
from .cutting import CutStep
from .distribution import Loop
from .reach import idling


class _Loop(NamedTuple):
    stages: Sequence[Any]
    links: Sequence[Name]  # the outputs of earlier recurrences that its projections read directly


class Stages:
    """A value is computed when it is first asked for. What needs no recurrence comes before all of them."""

    def __init__(self, cut: CutStep, arguments: Sequence[Value], frozen: set[Value], is_trained: bool) -> None:
        self.arguments, self._frozen, self.is_trained = arguments, frozen, is_trained
        step, self._ragged = cut.graph, cut.ragged
        self.idling = self.trained(uneven := idling([each.loop for each in cut.loops], cut.outputs)) & uneven
        self.computed: list[Value] = []  # by maps, and by projections that feed no recurrence
        self.read: list[Value] = []  # by recurrences and the projections that feed them
        self.unread: set[Name] = set()
        self._early: list[Any] = []
        self._late: list[Any] = []
        self._known, self._late_values = set(arguments), set[Value]()
        self._stand_ins: dict[Value, tuple[Value, bool]] = {}
        self._readers: Counter[Name] = Counter()
        self._saved_by_loop = aliasing.saved_by_loop(step, self.trained([*step.outputs, *step.new_states]))

    def trained(self, values: Iterable[Value]) -> set[Value]:
        """Those of the values and their ancestors that need a gradient in this call."""
        found: set[Value] = set()
        for value in graph.ancestors(values) if self.is_trained else ():
            is_reached = value not in self._frozen if value.op == "argument" else not found.isdisjoint(value.operands)
            if value.differentiable and is_reached:
                found.add(value)
        return found

    def idling_in(self, loop: Loop) -> set[Value]:
        """The loop's values that may be idle unknown to `liveness`: in some rows, or because of a later recurrence."""
        if self._ragged or not self.idling.isdisjoint(loop.stored.values()):
            return self.idling.intersection(graph.ancestors([*loop.stored, *loop.new_states]))
        return set()

    def add_map(self, name: Name, compute: Callable[[Tensors, int], Any], reads: Iterable[Value] | None = None) -> Name:
        """A map that does not say what it `reads` comes after the recurrences so far."""
        self._add(Map(name, compute), reads)
        return name

    def rename(self, name: Name, source: Name, reads: Iterable[Value] | None = None) -> Name:
        self._add(Map.renaming(name, source), reads)
        return name

    def add_recurrence(self, stages: Sequence[Any], results: Iterable[Value]) -> None:
        """The stages are a recurrence and the projections that feed it."""
        links = list(
            {stage.x for stage in stages if isinstance(stage, Projection)} & self._late_values - {*self.computed}
        )
        self._readers.update(links)
        self._late.append(_Loop(stages, links))
        self._known.update(results)
        self._late_values.update(results)

    def stand_for(self, stand_in: Value, sequence: Value, fills: bool) -> None:
        """The stand-in is a recurrence's output. `fills` says that a map reads it with its padded rows filled in."""
        self._stand_ins[stand_in] = sequence, fills

    def compute(self, results: Iterable[Value]) -> None:
        for value in graph.ancestors(results, self._known):
            if value not in self._known:
                self._compute(value)
                self._known.add(value)
                self.computed.append(value)

    def operand(self, value: Value, is_read: bool) -> Name:
        """A tensor for a recurrence or its projections. `is_read` says whether their backward pass reads it.

        Before that pass, the caller may overwrite any argument that the loop would not have saved.
        """
        self.compute([value])
        self.read.append(value)
        source = aliasing.viewed(value)
        if not self.is_trained or source not in self.arguments or source in self._saved_by_loop:
            return value
        if is_read:
            contiguous = torch.contiguous_format
            return self.add_map(("copy", value), lambda tensors, T: tensors[value].clone(memory_format=contiguous), [])
        self.unread.add(("unread", value))
        return self.rename(("unread", value), value, [])

    def projected(self, x: Value, is_read: bool) -> Name:
        """Likewise for what a projection multiplies, which may be a recurrence's output as it is."""
        if x in self._stand_ins and (sequence := self._stand_ins[x][0]).op == "argument":
            self.read.append(x)
            return sequence
        return self.operand(x, is_read)

    def follows_a_recurrence(self, name: Name) -> bool:
        return name in self._late_values

    def in_order(self) -> list[Any]:
        """A recurrence continues the chain before it only if it alone reads that chain's sequences."""
        stages = list(self._early)
        for item in self._late:
            if not isinstance(item, _Loop):
                stages.append(item)
                continue
            is_linked = item.links and all(self._readers[link] == 1 for link in item.links)
            if stages and not isinstance(stages[-1], (Map, Recurrence) if is_linked else Map):
                stages.append(Map(None, lambda tensors, T: None))  # which ends the chain
            stages += item.stages
        return stages

    def _compute(self, value: Value) -> None:
        if value in self._stand_ins:
            sequence, fills = self._stand_ins[value]
            self.compute([sequence])
            self._readers[sequence] += 1
            if fills:
                self.add_map(value, lambda known, T: known["padding"].fill(known[sequence]))
            else:
                self.rename(value, sequence)
        elif value.op == "linear":
            x, (weight,), bias = value.args
            names = self.operand(x, is_read=True), self.operand(weight, is_read=True)
            sizes, bias = (value.shape[1], x.shape[1]), bias and self.operand(bias, is_read=False)
            self._add(Projection(value, *names, *sizes, value.dtype, bias, idles=value in self.idling), value.operands)
        elif same := as_linear(value):
            if value in self.idling:
                self.idling.update(x for x in graph.ancestors([same], value.operands) if x.op == "linear")
            self.compute([same])
            self.rename(value, same, [same])
        elif value in self.idling and needs_guard(value):
            varying = [operand for operand in value.operands if operand.kind != Kind.FIXED]
            axes = 2 if self._ragged and keeps_rows_apart(value) else 1
            self._add(Map(value, guarded(value, for_all_steps(value), axes, varying)), value.operands)
        else:
            self._add(Map(value, for_all_steps(value)), value.operands)

    def _add(self, stage: Map | Projection, reads: Iterable[Value] | None) -> None:
        if reads is None or not self._late_values.isdisjoint(reads):
            self._late.append(stage)
            self._late_values.add(stage.result)  # type: ignore[arg-type]
        else:
            self._early.append(stage)
