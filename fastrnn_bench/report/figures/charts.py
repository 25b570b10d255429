"""Draws bars and lines from the rows of one phase, as `labels.with_ranking` gives them.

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

from fastrnn_bench.report import labels

Colours = Mapping[str, ColorType]

_AXIS_TITLES = {
    "seq_len": "sequence length T",
    "batch": "batch size B",
    "input_size": "input size I",
    "hidden_size": "hidden size H",
    "layers": "layers L",
}


def ranked_bars(rows: pd.DataFrame, left_out: list[str], colours: Colours) -> Figure:
    """The models of one case, fastest first, with the range of their rounds and their speed-up."""
    launches, has_sections = labels.launches_in(rows), rows["rivals"].nunique() > 1
    lines = rows.groupby("launch").size().max() + has_sections * rows["rivals"].nunique()
    figure = Figure(figsize=(2.6 + 4.4 * len(launches), 1.9 + 0.32 * lines), layout="constrained")
    for launch, axes in zip(launches, figure.subplots(1, len(launches), squeeze=False)[0], strict=True):
        _style(axes, labels.LAUNCH_TITLES[launch])
        _draw_bars(axes, labels.fastest_first(rows[rows["launch"] == launch]), has_sections, colours)
        axes.set_ylim(lines - 0.4, -0.6)

    baselines = labels.baselines(rows)
    key = "Median and range of the rounds" + (f"; speed-up over {baselines} in brackets" if baselines else "")
    _caption(figure, rows, swept=None, notes=[key, *left_out])
    return figure


def sweep_lines(rows: pd.DataFrame, swept: str, left_out: list[str], colours: Colours) -> Figure:
    """Each model's time against one size, with the range of its rounds as a band, and its throughput below."""
    # A model without a baseline does less work than its group's first, and is drawn with those.
    first_baseline = next((name for name in rows["baseline"] if name), "")
    sections = list(rows.groupby(rows["baseline"].replace("", first_baseline), sort=False))
    figure = Figure(figsize=(11.5, 1 + 5.4 * len(sections)), layout="constrained")
    for (baseline, own), part in zip(sections, figure.subfigures(len(sections), squeeze=False)[:, 0], strict=True):
        if len(sections) > 1:
            part.suptitle(labels.rivals_title(str(baseline)), size=11, weight="bold")
        _draw_sweep(part, own, swept, colours)
    _caption(figure, rows, swept, notes=["Median and range of the rounds", *left_out])
    return figure


def _draw_bars(axes: Axes, ranked: pd.DataFrame, has_sections: bool, colours: Colours) -> None:
    starts = ~ranked["rivals"].duplicated().to_numpy()
    places = np.arange(len(ranked)) + has_sections * starts.cumsum()  # each section's title takes a line
    bars = axes.barh(
        places,
        ranked["median_ms"],
        height=0.7,
        xerr=_spread(ranked),
        color=[colours[model] for model in ranked["model"]],
        error_kw={"elinewidth": 0.9, "capsize": 2.5, "capthick": 0.9},
    )
    for place, is_first, bar, (_, row) in zip(places, starts, bars, ranked.iterrows(), strict=True):
        speedup = labels.format_speedup(row["speedup"])
        text = labels.format_number(row["median_ms"]) + (f"  ({speedup})" if speedup else "")
        end, weight = max(row["median_ms"], row["high_ms"]), "bold" if is_first and row["rivals"] else "normal"
        axes.annotate(text, (end, place), (5, 0), textcoords="offset points", va="center", size=9, weight=weight)
        if not row["rivals"]:
            bar.set(hatch="///", edgecolor="white", linewidth=0)
        if is_first and has_sections:
            title = labels.rivals_title(row["rivals"])
            axes.annotate(title, (0, place - 0.9), (5, 0), textcoords="offset points", va="center", size=9, c="0.35")
            axes.axhline(place - 1.35, color="0.75", linewidth=0.8)
    axes.set_yticks(places, [_name(row) for _, row in ranked.iterrows()])
    axes.set(xlabel="time (ms)", xlim=(0, 1.36 * max(ranked["median_ms"].max(), ranked["high_ms"].max())))
    axes.tick_params(axis="y", length=0)
    axes.grid(axis="x", color="0.92")


def _draw_sweep(part: SubFigure, rows: pd.DataFrame, swept: str, colours: Colours) -> None:
    """A panel of times for each launch mode, and under them the throughput of the last mode."""
    launches = labels.launches_in(rows)
    measures = [name for name in labels.THROUGHPUT_TITLES if name in rows and rows[name].notna().any()]
    grid = part.add_gridspec(1 + bool(measures), 6, height_ratios=[3, 2][: 1 + bool(measures)])
    lines: dict[str, Line2D] = {}
    for row, panels in enumerate(
        [[(launch, "median_ms") for launch in launches], [(launches[-1], m) for m in measures]]
    ):
        for place, (launch, column) in enumerate(panels):
            width = 6 // len(panels)
            axes = part.add_subplot(grid[row, place * width : (place + 1) * width])
            _style(axes, labels.LAUNCH_TITLES[launch])
            lines |= _draw_lines(axes, rows[rows["launch"] == launch], swept, sorted(set(rows[swept])), column, colours)
    part.legend(lines.values(), lines.keys(), loc="outside right center", frameon=False)


def _draw_lines(
    axes: Axes, rows: pd.DataFrame, swept: str, sizes: list[int], column: str, colours: Colours
) -> dict[str, Line2D]:
    lines = {}
    for own in labels.split(rows, ["model"]):
        first = own.iloc[0]
        points = own.set_index(swept).reindex(sizes)  # a size without a time leaves a gap
        colour, style = colours[first["model"]], "o-" if first["rivals"] else "o--"
        (lines[_name(first)],) = axes.plot(sizes, points[column], style, color=colour, ms=4)
        if column == "median_ms":
            axes.fill_between(sizes, points["low_ms"], points["high_ms"], color=colour, alpha=0.18, linewidth=0)
    axes.set(xscale="log", xlabel=_AXIS_TITLES[swept], ylabel=labels.THROUGHPUT_TITLES.get(column, "time (ms)"))
    ticks = sizes[:: 1 + len(sizes) // 10]
    axes.set_xticks(ticks, map(str, ticks), size=9)
    if (spread := rows[column].max() / rows[column].min()) > 5:
        axes.set_yscale("log")
        axes.yaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5) if spread < 300 else (1,)))
    axes.yaxis.set_major_formatter(ticker.EngFormatter() if column == "tokens_per_s" else "{x:g}")
    axes.minorticks_off()
    axes.grid(color="0.92")
    return lines


def _style(axes: Axes, title: str) -> None:
    axes.set_title(title, loc="left", size=10, weight="bold")
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_axisbelow(True)


def _caption(figure: Figure, rows: pd.DataFrame, swept: str | None, notes: list[str]) -> None:
    first = rows.iloc[0].copy()
    if rows["case_name"].nunique() > 1:
        first["case_name"] = ""
    case = ", ".join(labels.case_parts(first, without=[swept] if swept else []))
    figure.suptitle(f"{labels.group_title(first)}\n{labels.PHASE_TITLES[first['phase']]}: {case}", size=11)
    if unchecked := labels.unchecked(rows):
        notes = [*notes, f"Unchecked: {', '.join(unchecked)}"]
    figure.supxlabel("\n".join([*notes, *labels.caveats(rows)]), x=0.01, ha="left", size=8, color="0.35", wrap=True)


def _name(row: pd.Series) -> str:
    return labels.model_label(row) + (f" ({row['backend']})" if labels.used_fallback(row) else "")


def _spread(rows: pd.DataFrame) -> list[pd.Series]:
    below, above = rows["median_ms"] - rows["low_ms"], rows["high_ms"] - rows["median_ms"]
    return [distance.fillna(0).clip(lower=0) for distance in (below, above)]
