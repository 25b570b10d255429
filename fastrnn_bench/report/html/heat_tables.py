"""A scoreboard as coloured tables, which stay legible on a phone where its heat map would not."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from matplotlib.colors import to_hex

from fastrnn_bench.report import labels
from fastrnn_bench.report.figures.heat_map import COLOURS, SCALE, ink
from fastrnn_bench.report.scoreboard import Scoreboard, geometric_mean, line_names


class HeatCell(NamedTuple):
    text: str
    background: str
    ink: str


class HeatLine(NamedTuple):
    name: str
    sizes: str
    cells: list[HeatCell]


@dataclass(frozen=True)
class HeatTable:
    """One phase and launch mode."""

    title: str
    mean: str
    worst: str
    counted: str
    lines: list[HeatLine]


def heat_tables(board: Scoreboard) -> dict[str, list[HeatTable]]:
    """By the phase's title, the most work first."""
    return {
        labels.PHASE_TITLES[phase.rows["phase"].iloc[0]]: [_table(phase, name) for name in reversed(phase.launches())]
        for phase in board.phases()
    }


def _table(board: Scoreboard, launch: str) -> HeatTable:
    rows = board.launches()[launch]
    sizes = [", ".join(labels.shape_parts(row)) for _, row in board.lines().iterrows()]
    cells = [
        [HeatCell(text, to_hex(COLOURS(SCALE(ratio))), ink(ratio)) for text, ratio in zip(texts, ratios, strict=True)]
        for texts, ratios in zip(board.cells(launch), board.grid(launch, rows["speedup"], math.nan), strict=True)
    ]
    mean, worst = (labels.format_speedup(ratio) or "none" for ratio in (geometric_mean(rows), rows["speedup"].min()))
    lines = list(map(HeatLine, line_names(board), sizes, cells))
    return HeatTable(labels.LAUNCH_TITLES[launch], mean, worst, board.counted(launch), lines)
