"""Draws one phase of a scoreboard: a cell for each case and precision, and a panel for each launch mode."""

import math
from copy import copy

from matplotlib import colormaps
from matplotlib.colors import LogNorm, to_hex
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from fastrnn_bench.report.scoreboard import FALLBACK_MARK, Scoreboard

FULL_COLOUR = 8  # the ratio, either way, at which the scale ends. It is fixed, so that two maps can be compared
SCALE, COLOURS = LogNorm(1 / FULL_COLOUR, FULL_COLOUR), colormaps["RdBu"].with_extremes(bad="0.8")


def background(ratio: float) -> str:
    return to_hex(COLOURS(SCALE(ratio)))


def ink(ratio: float) -> str:
    """The colour of the text on that ratio's cell."""
    return "white" if abs(math.log(ratio, FULL_COLOUR)) > 0.6 else "black"


def heat_map(board: Scoreboard) -> Figure:
    panels, lines, precisions = board.panels(), board.lines(), board.precisions
    width = 4.2 + max(2.9, 1.05 * len(precisions)) * len(panels)
    figure = Figure(figsize=(width, 2.2 + 0.38 * len(lines)), layout="constrained")
    all_axes = figure.subplots(1, len(panels), squeeze=False, sharey=True)[0]
    for axes, panel in zip(all_axes, panels, strict=True):
        mesh = axes.pcolormesh(panel.ratios, norm=copy(SCALE), cmap=COLOURS, edgecolors="white", linewidth=1.5)
        for line, cells in enumerate(panel.texts):
            for column, text in enumerate(cells):
                colour = ink(panel.ratios[line][column])
                axes.text(column + 0.5, line + 0.5, text.replace(" ", "\n"), ha="center", va="center", size=9, c=colour)
                if text.endswith(FALLBACK_MARK):
                    axes.add_patch(Rectangle((column, line), 1, 1, hatch="////", fill=False, lw=0, color="0.75"))
        mean, worst = panel.mean or "none", panel.worst or "none"
        axes.set_title(panel.title.replace(", ", "\n"), size=10, weight="bold")
        axes.set_xlabel(f"geometric mean {mean}, worst {worst}\n({panel.counted} ratios)", size=9)
        axes.set_xticks([column + 0.5 for column in range(len(precisions))], precisions)
        axes.tick_params(length=0, labeltop=True, labelbottom=False)
        axes.spines[:].set_visible(False)

    names = [f"{name}\n{shape}" for name, shape in zip(board.names().values(), board.subtitles(), strict=True)]
    all_axes[0].set_yticks([line + 0.5 for line in range(len(lines))], names, size=8)
    all_axes[0].set_ylim(len(lines), 0)
    bar = figure.colorbar(mesh, ax=list(all_axes), ticks=[1 / 8, 1 / 4, 1 / 2, 1, 2, 4, 8], format="{x:g}×", aspect=30)
    bar.minorticks_off()
    figure.suptitle(f"{board.title}\n{board.phase_title}", size=11, wrap=True)
    figure.supxlabel("\n".join([*board.notes(), board.provenance]), x=0.01, ha="left", size=8, color="0.35", wrap=True)
    return figure
