"""A state that a cell keeps in its modules' attributes, and the cell that takes such a state as an argument instead."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import CellType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from . import trees
from .refusal import Refusal

# Of the dicts that every module has, only that of its buffers holds what a step may assign.
NO_TABLES = frozenset(vars(nn.Module())) - {"_buffers"}


class Slot(NamedTuple):
    """An attribute of one of a cell's holders, or an item of a dict that is such an attribute."""

    holder: int  # its position
    table: str  # the dict's name, or ""
    key: Any

    def container(self, holders: Sequence[Any]) -> Any:
        return getattr(holders[self.holder], self.table) if self.table else holders[self.holder]

    def find(self, holders: Sequence[Any]) -> Any:
        """Its value, or None if it has none."""
        attributes = vars(holders[self.holder])
        return (attributes.get(self.table, {}) if self.table else attributes).get(self.key)

    def read(self, holders: Sequence[Any]) -> Any:
        container = self.container(holders)
        return container[self.key] if self.table else getattr(container, self.key)

    def write(self, holders: Sequence[Any], value: Any) -> None:
        if self.table:
            self.container(holders)[self.key] = value
        else:
            object.__setattr__(holders[self.holder], self.key, value)


class Assigns(Refusal):
    """The cell's only side effect is that it assigns to these slots."""

    def __init__(self, slots: Sequence[Slot]) -> None:
        super().__init__(f"the cell assigns to `{slots[0].key}`")
        self.slots = slots


def kind_of(cell: Any) -> Any:
    """Its code or its class. Asking a module for an attribute that it lacks would take microseconds."""
    return type(cell) if isinstance(cell, nn.Module) else getattr(cell, "__code__", type(cell))


def holders_of(cell: Any) -> list[Any]:
    """The objects whose attributes may be state: the cell's own object, and the modules that it has or names."""
    found: dict[int, Any] = {}

    def visit(part: Any, is_callee: bool, depth: int) -> None:
        parts: Sequence[Any] = ()
        if isinstance(part, nn.Module):
            found.update((id(module), module) for module in part.modules())
        elif inspect.isfunction(part):
            closure = [x.cell_contents for x in part.__closure__ or () if x != CellType()]
            parts = [*closure, *(part.__defaults__ or ()), *map(part.__globals__.get, part.__code__.co_names)]
        elif inspect.ismethod(part):
            visit(part.__self__, True, depth)
        elif isinstance(part, functools.partial):
            visit(part.func, True, depth)
            parts = [*part.args, *part.keywords.values()]
        elif isinstance(part, (list, tuple)) and part and isinstance(part[0], nn.Module):
            parts = part
        elif is_callee and isinstance(getattr(part, "__dict__", None), dict):
            found[id(part)], parts = part, list(vars(part).values())
        for each in parts if depth else ():
            visit(each, False, depth - 1)

    visit(cell, True, 3)
    return list(found.values())


def _tables(holder: Any) -> dict[str, dict[Any, Any]]:
    return {name: x for name, x in vars(holder).items() if isinstance(x, dict) and name not in NO_TABLES}


def slots_of(cell: Any, assigned: Sequence[tuple[Any, Any]]) -> list[Slot] | None:
    """The slots for these pairs of an object and a key, if each is one. A `WithSlots` may assign its own unnoticed."""
    holders, own = (cell.holders, cell.slots) if isinstance(cell, WithSlots) else (holders_of(cell), ())
    places = {id(holder): (position, "") for position, holder in enumerate(holders)}
    places |= {id(x): (position, name) for position, y in enumerate(holders) for name, x in _tables(y).items()}
    if not all(id(container) in places for container, _ in assigned):
        return None
    return [slot for container, key in assigned if (slot := Slot(*places[id(container)], key)) not in own]


@contextmanager
def restoring(holders: Sequence[Any]) -> Iterator[list[dict[Any, Any]]]:
    """Takes back all assignments to the holders' slots. Yields the dicts that hold them."""
    tables = [table for holder in holders for table in (vars(holder), *_tables(holder).values())]
    before = [dict(table) for table in tables]
    try:
        yield tables
    finally:
        for table, items in zip(tables, before, strict=True):
            for key in table.keys() - items.keys():
                del table[key]
            for key, value in items.items():
                if key not in table or table[key] is not value:
                    table[key] = value


class WithSlots:
    """A cell without side effects. Its state is that of the given cell, followed by the tensors in the slots.

    `sources` has each slot's position in that state, since several slots may hold one tensor.
    """

    def __init__(
        self, cell: Callable[..., Any], nesting: Any, own: int, holders: list[Any], slots: Any, sources: Any
    ) -> None:
        self.cell, self.nesting, self.own = cell, nesting, own
        self.holders, self.slots, self.sources = holders, slots, sources

    def __call__(self, xs: list[Tensor], state: dict[str, list[Tensor]]) -> Any:
        if torch.compiler.is_dynamo_compiling():  # and what Dynamo assigns is never carried out
            return self._step(xs, state["leaves"])
        with restoring(self.holders):
            return self._step(xs, state["leaves"])

    def write(self, leaves: Sequence[Tensor]) -> None:
        for slot, source in zip(self.slots, self.sources, strict=True):
            slot.write(self.holders, leaves[source])

    def _step(self, xs: list[Tensor], leaves: list[Tensor]) -> Any:
        self.write(leaves)
        output, new_states = trees.call_cell(self.cell, self.nesting, [*xs, *leaves[: self.own]])
        for slot, source in zip(self.slots, self.sources, strict=True):
            if source == len(new_states):
                new_states.append(slot.read(self.holders))
            elif slot.read(self.holders) is not new_states[source]:
                raise ValueError("two attributes hold one tensor before the step, and two after it")
        return output, {"leaves": new_states}
