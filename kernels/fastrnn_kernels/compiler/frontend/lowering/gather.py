"""Turns selections back into views and concatenations, with none at all where a selection is a whole tensor."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from ..aten import graph
from ..aten.graph import Value
from ..refusal import Refusal
from .indexing import MAX_PARTS, Index, Offsets, Selection, grid, whole

Axis = tuple[int, int]  # size and stride


def gather(selections: Sequence[Selection], dim: int) -> Value:
    """The matrix of the selections, one after another along `dim`: 0 for rows, 1 for units."""
    parts: list[Value] = []
    normalised = [_shifted(selection, dim) for selection in selections]
    for (value, across), run in itertools.groupby(normalised, lambda part: (part.value, part.at[1 - dim])):
        along = [part.at[dim] for part in run]
        for pieces in [tuple(itertools.chain(*along))], along, _even_runs(tuple(itertools.chain(*along))):
            views = [_view(value, Index(across, piece) if dim else Index(piece, across)) for piece in pieces]
            if len(views) <= MAX_PARTS and None not in views:
                parts += [view for view in views if view is not None]
                break
        else:
            raise Refusal("the cell reads a tensor in an order that no view gives", value.line)
    return graph.cat(parts, dim)


def take_part(value: Value, units: Offsets) -> Value:
    """The matrix [B, len(units)] of some units of a value that starts with the batch."""
    B = value.shape[0]
    return gather([Selection(value, whole(B, value.numel // B).take(units))], 1)


def join_parts(parts: Sequence[Value], units: Sequence[Offsets]) -> Value:
    """The inverse of `take_part`, given every part and its units."""
    order = list(itertools.chain(*units))
    return take_part(graph.cat(parts, 1), tuple(sorted(range(len(order)), key=order.__getitem__)))


def position(selection: Selection) -> tuple[int, int]:
    """Sorting by this puts the pieces of one tensor side by side, in their own order."""
    return selection.value.serial, selection.at.rows[0] + selection.at.units[0]


def _shifted(selection: Selection, dim: int) -> Selection:
    """The same elements, with the offsets across `dim` starting at 0, so that those of neighbours compare equal."""
    rows, units = selection.at
    shift = rows[0] if dim else -units[0]
    return Selection(selection.value, Index(tuple(row - shift for row in rows), tuple(unit + shift for unit in units)))


def _even_runs(offsets: Offsets) -> list[Offsets]:
    runs = [[offsets[0]]]
    for offset in offsets[1:]:
        run = runs[-1]
        if offset - run[-1] in (0, 1) and (len(run) == 1 or offset - run[-1] == run[1] - run[0]):
            run.append(offset)
        else:
            runs.append([offset])
    return [tuple(run) for run in runs[: MAX_PARTS + 1]]


def _axes(offsets: Offsets) -> list[Axis] | None:
    """The strided block that has these offsets from its first element, if there is one."""
    axes: list[Axis] = []
    remaining = offsets
    while len(remaining) > 1:
        stride = remaining[1] - remaining[0]
        size = next((i for i, x in enumerate(remaining) if x != remaining[0] + i * stride), len(remaining))
        axes.insert(0, (size, stride))
        remaining = remaining[::size]
    block = grid([size for size, _ in axes], [stride for _, stride in axes])
    matches = block == tuple(offset - offsets[0] for offset in offsets) and all(stride >= 0 for _, stride in axes)
    return axes if matches else None


def _view(value: Value, index: Index) -> Value | None:
    """Reshapes the value so that each stride is that of an axis, then narrows, permutes and expands it."""
    row_axes, unit_axes = _axes(index.rows), _axes(index.units)
    if row_axes is None or unit_axes is None:
        return None
    axes = row_axes + unit_axes
    sizes = {stride: size for size, stride in axes if stride}
    strides = sorted({*sizes, 1}, reverse=True)
    spans = list(zip([value.numel, *strides], strides, strict=False))
    if len(sizes) < sum(stride > 0 for _, stride in axes) or any(outer % inner for outer, inner in spans):
        return None
    view = graph.reshape(value, [outer // inner for outer, inner in spans])
    for dim, (outer, stride) in enumerate(spans):
        start, size = (index.rows[0] + index.units[0]) % outer // stride, sizes.get(stride, 1)
        if start + size > view.shape[dim]:
            return None
        view = graph.narrow(view, dim, start, size)
    order = [strides.index(stride) for _, stride in axes if stride]
    view = graph.permute(view, order + [dim for dim in range(len(strides)) if dim not in order])
    if view.numel < math.prod(size for size, _ in axes):
        view = graph.reshape(view, [size if stride else 1 for size, stride in axes])
        view = graph.expand(view, [size for size, _ in axes])
    return graph.reshape(view, (len(index.rows), len(index.units)))
