"""Draws bars and lines from the rows of one phase, as `noise.with_noise` gives them.

Models with different baselines compute different things, so each baseline's models are drawn apart.
"""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.lines import Line2D
from matplotlib.typing import ColorType

from fastrnn_bench.report import labels, noise
from fastrnn_bench.report.provenance import provenance
from fastrnn_bench.report.sweeps import Axis
from fastrnn_bench.results.load import valid_memory

Colours = Mapping[str, ColorType]

_MEMORY_TITLE = "peak memory (MiB)"
_AXIS_TITLES = {
    "seq_len": "sequence length T",
    "batch": "batch size B",
    "input_size": "input size I",
    "hidden_size": "hidden size H",
    "layers": "layers L",
}


def ranked_bars(rows: pd.DataFrame, left_out: list[str], colours: Colours) -> Figure:
    """The models of one case, fastest first, with the range of their rounds, their speed-up and their memory."""
    panels, has_sections = _panels(rows), rows["rivals"].nunique() > 1
    lines = rows.groupby("launch").size().max() + has_sections * rows["rivals"].nunique()
    widths = [4.4 if column == "median_ms" else 2.2 for _, column in panels]
    figure = Figure(figsize=(2.6 + sum(widths), 2.2 + 0.32 * lines), layout="constrained")
    all_axes = figure.subplots(1, len(panels), squeeze=False, width_ratios=widths)[0]
    for (launch, column), axes in zip(panels, all_axes, strict=True):
        _style(axes, launch, column)
        draw = _draw_bars if column == "median_ms" else _draw_memory_bars
        draw(axes, labels.fastest_first(rows[rows["launch"] == launch]), has_sections, colours)
        axes.set_ylim(lines - 0.4, -0.6)

    baselines = labels.baselines(rows)
    key = f"Ranges that overlap share a rank ({noise.TIE_MARK})"
    key += f"; speed-up over {baselines} in brackets" if baselines else ""
    _caption(figure, rows, swept=(), notes=[key, *left_out])
    return figure


def sweep_lines(rows: pd.DataFrame, swept: Axis, left_out: list[str], colours: Colours) -> Figure:
    """Each model's time along an axis, with the range of its rounds as a band, and its memory."""
    # A model without a baseline does less work than its group's first, and is drawn with those.
    baselines = labels.baseline_titles(rows)
    sections = list(rows.groupby(baselines.replace("", next(filter(None, baselines), "")), sort=False))
    figure = Figure(figsize=(3.5 + 3.4 * len(_panels(rows)), 1.4 + 3.4 * len(sections)), layout="constrained")
    for (baseline, own), part in zip(sections, figure.subfigures(len(sections), squeeze=False)[:, 0], strict=True):
        if len(sections) > 1:
            part.suptitle(labels.rivals_title(str(baseline)), size=11, weight="bold")
        _draw_sweep(part, own, swept, colours)
    _caption(figure, rows, swept, notes=left_out)
    return figure


def _draw_bars(axes: Axes, ranked: pd.DataFrame, has_sections: bool, colours: Colours) -> None:
    starts, places = ~ranked["rivals"].duplicated(), _places(ranked, has_sections)
    bars = axes.barh(
        places,
        ranked["median_ms"],
        height=0.7,
        xerr=[ranked["median_ms"] - ranked["low"], ranked["high"] - ranked["median_ms"]],
        color=[colours[model] for model in ranked["model"]],
        error_kw={"elinewidth": 0.9, "capsize": 2.5, "capthick": 0.9},
    )
    for place, is_first, bar, (_, row) in zip(places, starts, bars, ranked.iterrows(), strict=True):
        speedup = labels.format_speedup(row["speedup"])
        text = labels.format_number(row["median_ms"]) + (f"  ({speedup})" if speedup else "")
        end, weight = row["high"], "bold" if noise.is_first(row["rank"]) else "normal"
        axes.annotate(text, (end, place), (5, 0), textcoords="offset points", va="center", size=9, weight=weight)
        if not row["rivals"]:
            bar.set(hatch="///", edgecolor="white", linewidth=0)
        if is_first and has_sections:
            title = labels.rivals_title(row["rivals"])
            axes.annotate(title, (0, place - 0.9), (5, 0), textcoords="offset points", va="center", size=9, c="0.35")
            axes.axhline(place - 1.35, color="0.75", linewidth=0.8)
    axes.set_yticks(places, [f"{_name(row)}  {row['rank']}".strip() for _, row in ranked.iterrows()])
    axes.set(xlabel="time (ms)", xlim=(0, 1.36 * ranked["high"].max()))
    axes.tick_params(axis="y", length=0)
    axes.grid(axis="x", color="0.92")


def _draw_memory_bars(axes: Axes, ranked: pd.DataFrame, has_sections: bool, colours: Colours) -> None:
    """The models keep the places that they have by time."""
    peaks = valid_memory(ranked)
    bars = axes.barh(_places(ranked, has_sections), peaks.fillna(0), 0.7, color=[colours[m] for m in ranked["model"]])
    axes.bar_label(bars, [labels.format_number(peak) for peak in peaks], padding=5, size=9)
    axes.set(xlabel=_MEMORY_TITLE, xlim=(0, 1.25 * peaks.max()), yticks=[])
    axes.grid(axis="x", color="0.92")


def _places(ranked: pd.DataFrame, has_sections: bool) -> np.ndarray:
    """Each section's title takes a line."""
    return np.arange(len(ranked)) + has_sections * (~ranked["rivals"].duplicated()).to_numpy().cumsum()


def _draw_sweep(part: SubFigure, rows: pd.DataFrame, swept: Axis, colours: Colours) -> None:
    """A panel of times for each launch mode, and one of the last mode's memory."""
    panels, cases = _panels(rows), rows[list(swept)].drop_duplicates().sort_values(swept[0])
    lines: dict[str, Line2D] = {}
    for (launch, column), axes in zip(panels, part.subplots(1, len(panels), squeeze=False)[0], strict=True):
        _style(axes, launch, column)
        lines |= _draw_lines(axes, rows[rows["launch"] == launch], cases, column, colours)
    part.legend(lines.values(), lines.keys(), loc="outside right center", frameon=False)


def _panels(rows: pd.DataFrame) -> list[tuple[str, str]]:
    """Each panel's launch mode and column. A CPU's rows have no memory."""
    launches = labels.launches_in(rows)
    has_memory = (valid_memory(rows[rows["launch"] == launches[-1]]) > 0).any()
    return [(launch, "median_ms") for launch in launches] + [(launches[-1], "peak_mem_mb")] * int(has_memory)


def _draw_lines(
    axes: Axes, rows: pd.DataFrame, cases: pd.DataFrame, column: str, colours: Colours
) -> dict[str, Line2D]:
    """`cases` holds the swept sizes in order. The first of them places the points."""
    lines, sizes = {}, cases.iloc[:, 0]
    for own in labels.split(rows, ["model"]):
        first = own.iloc[0]
        points = cases.merge(own, "left")  # a size without a time leaves a gap
        colour, style = colours[first["model"]], "o-" if first["rivals"] else "o--"
        (lines[_name(first)],) = axes.plot(sizes, points[column], style, color=colour, ms=4)
        if column == "median_ms":
            axes.fill_between(sizes, points["low"], points["high"], color=colour, alpha=0.18, linewidth=0)
    axes.set(xscale="log", ylabel="time (ms)" if column == "median_ms" else _MEMORY_TITLE)
    axes.set_xlabel("\n".join(_AXIS_TITLES[size] for size in cases.columns))
    ticks = cases[:: 1 + len(cases) // 8]
    axes.set_xticks(ticks.iloc[:, 0], ["\n".join(map(str, tick)) for tick in ticks.to_numpy()], size=9)
    least, most = rows[column].min(), rows[column].max()
    if 0 < 5 * least < most:
        axes.set_yscale("log")
        axes.yaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5) if most < 300 * least else (1,)))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.minorticks_off()
    axes.grid(color="0.92")
    return lines


def _style(axes: Axes, launch: str, column: str) -> None:
    title = labels.LAUNCH_TITLES[launch] if column == "median_ms" else "memory"
    axes.set_title(title, loc="left", size=10, weight="bold")
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_axisbelow(True)


def _caption(figure: Figure, rows: pd.DataFrame, swept: Axis, notes: list[str]) -> None:
    first = rows.iloc[0].copy()
    if rows["case_name"].nunique() > 1:
        first["case_name"] = ""
    case = ", ".join(labels.case_parts(first, without=swept))
    figure.suptitle(f"{labels.group_title(first)}\n{labels.PHASE_TITLES[first['phase']]}: {case}", size=11)
    if unchecked := labels.unchecked(rows):
        notes = [*notes, f"Unchecked: {', '.join(unchecked)}"]
    notes = [f"Median and range of the rounds{noise.one_round_note(rows)}", *notes, *labels.caveats(rows)]
    figure.supxlabel("\n".join([*notes, provenance(rows)]), x=0.01, ha="left", size=8, color="0.35", wrap=True)


def _name(row: pd.Series) -> str:
    return labels.model_label(row) + (f" ({row['backend']})" if labels.used_fallback(row) else "")
