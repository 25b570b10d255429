"""Finds the sweeps among some rows: the cases that differ along one axis."""

from collections.abc import Iterator

import pandas as pd

from fastrnn_bench.report import labels
from fastrnn_bench.results.schema import SIZES

Axis = tuple[str, ...]  # one size, or several that move together, as I and H often do

MIN_LINKED_POINTS = 3  # any two sizes move together over two cases

# The cases of a sweep may come from several runs, if those ran the same code.
_SETTING = [
    *(name for name in labels.COMPARISON_GROUP if name not in ("run_id", *SIZES)),
    *("commit", "torch_version", "triton_version"),
]


def sweeps(rows: pd.DataFrame) -> Iterator[tuple[Axis, pd.DataFrame]]:
    for setting in labels.split(rows, _SETTING):
        for axis in _axes(setting[list(SIZES)].drop_duplicates()):
            for part in labels.split(setting, ["group", *(size for size in SIZES if size not in axis)]):
                yield axis, part


def _axes(cases: pd.DataFrame) -> list[Axis]:
    varying = [size for size in SIZES if cases[size].nunique() > 1]
    axes = (tuple(other for other in varying if _move_together(cases[size], cases[other])) for size in varying)
    return list(dict.fromkeys(axes))


def _move_together(one: pd.Series, other: pd.Series) -> bool:
    """Whether they are equal, or one rises or falls whenever the other rises."""
    ranks = one.rank(method="dense")
    in_step = any(ranks.equals(other.rank(method="dense", ascending=rises)) for rises in (True, False))
    return one.equals(other) or (in_step and one.nunique() >= MIN_LINKED_POINTS)
