"""Fuses a cell that keeps state in its modules' attributes, as the neurons of snnTorch and SpikingJelly do.

Those attributes become further states, and get their last values after the scan. They often start as a number or an
empty tensor, so the first step runs in Python unless they already are as a step leaves them.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..compiler.frontend import trees
from ..compiler.frontend.aten.graph import Row
from ..compiler.frontend.attributes import Assigns, Slot, WithSlots, holders_of, kind_of
from ..compiler.frontend.refusal import Refusal
from .scan_call import ScanCall
from .scan_capture import Fused, fuse_cell

MAX_LAYOUTS = 256  # for one kind of cell


class _Layout(NamedTuple):
    slots: tuple[Slot, ...]
    sources: tuple[int, ...]  # as in `WithSlots`
    rows: list[Row]  # of the states that the slots add


# By a cell's kind, its holders' types, and the call's shapes. Each is only a guess, which the capture confirms.
_layouts: dict[Any, dict[Hashable, dict[Hashable, _Layout]]] = {}


def is_known_to_assign(cell: Callable[..., Any]) -> bool:
    known = _layouts.get(kind_of(cell)) if _layouts else None
    return tuple(map(type, holders_of(cell))) in known if known else False


class AssigningCell:
    def __init__(self, cell: Callable[..., Any], nesting: Any) -> None:
        self.cell, self.nesting, self.holders = cell, nesting, holders_of(cell)
        self._of_kind = _layouts.setdefault(kind_of(cell), {})
        self._types = tuple(map(type, self.holders))

    def fuse_as_before(self, call: ScanCall) -> Fused | None:
        """None unless the attributes are as a step of an earlier call has left them."""
        if layout := self._of_kind.get(self._types, {}).get(_shapes(call)):
            with suppress(Refusal):  # which `fuse` then meets again
                return self._fuse(layout, call, retry=False)
        return None

    def fuse(self, call: ScanCall, retry: bool) -> Fused:
        """For a cell that has taken a step. Raises a `Refusal`."""
        if fused := self.fuse_as_before(call):
            return fused
        try:
            return fuse_cell(self.cell, self.nesting, call, retry)  # if only its first step assigns
        except Assigns as assigns:
            slots, line = tuple(assigns.slots), assigns.line
        values = [slot.find(self.holders) for slot in slots]
        for slot, value in zip(slots, values, strict=True):
            if not isinstance(value, Tensor) or value.device != call.sequences[0].device:
                held = f"a tensor on {value.device}" if isinstance(value, Tensor) else "no tensor"
                raise Refusal(f"the cell assigns to `{slot.key}` at every step, which holds {held}", line)

        apart = _Layout(slots, tuple(range(len(call.states), len(call.states) + len(slots))), _rows(values))
        leaves = list(call.states)
        for value in values:
            leaves += [value] * all(value is not leaf for leaf in leaves)
        sources = tuple(next(n for n, leaf in enumerate(leaves) if leaf is value) for value in values)
        if sources != apart.sources:
            with suppress(Refusal):  # if only the first step leaves one tensor in two places
                return self._remember(_Layout(slots, sources, _rows(leaves[len(call.states) :])), call, retry)
        try:
            return self._remember(apart, call, retry)
        except Refusal as refusal:
            refusal.line = refusal.line or line
            raise

    def _remember(self, layout: _Layout, call: ScanCall, retry: bool) -> Fused:
        fused, known = self._fuse(layout, call, retry), self._of_kind.setdefault(self._types, {})
        if len(known) >= MAX_LAYOUTS:
            known.clear()
        known[_shapes(call)] = layout
        return fused

    def _fuse(self, layout: _Layout, call: ScanCall, retry: bool) -> Fused:
        leaves, own = list(call.states), len(call.states)
        for slot, source in zip(layout.slots, layout.sources, strict=True):
            value = slot.find(self.holders)
            leaves += [value] * (source == len(leaves))
            if not isinstance(value, Tensor) or value is not leaves[source]:
                raise Refusal(f"`{slot.key}` is not as a step leaves it")
        if _rows(leaves[own:]) != layout.rows:
            raise Refusal("an attribute has another shape than a step gives it")
        cell = WithSlots(self.cell, self.nesting, own, self.holders, layout.slots, layout.sources)
        nesting = trees.nesting_of((call.sequences, {"leaves": leaves}))
        fused = fuse_cell(cell, nesting, call._replace(states=leaves), retry)
        # The check cannot tell a step that reads its state from one that reads the tensor which the slot holds now.
        if not {id(leaves[source]) for source in layout.sources}.isdisjoint(map(id, fused.captured)):
            raise Refusal("the cell assigns to an attribute whose tensor it also reads from elsewhere")
        if fused.unlike_steps:
            raise Refusal("the cell keeps a state in attributes, and does something else in its second step than later")
        return fused._replace(assigning=cell)


def _rows(tensors: Sequence[Tensor]) -> list[Row]:
    return [(x.shape, x.dtype, x.device) for x in tensors]


def _shapes(call: ScanCall) -> Hashable:
    device = call.sequences[0].device.type
    autocast = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
    return autocast, *[(x.shape[1:], x.dtype, x.device) for x in call.sequences], *_rows(call.states)
