"""Draws bars and lines. Each figure has a panel per launch mode, and takes the rows of one phase."""

import itertools
from collections.abc import Mapping

import pandas as pd
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure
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
    most = rows.groupby("launch").size().max()
    figure, panels = _panels(rows, height=1.9 + 0.32 * most)
    for launch, axes in panels.items():
        ranked = labels.fastest_first(rows[rows["launch"] == launch])
        bars = axes.barh(
            range(len(ranked)),
            ranked["median_ms"],
            height=0.7,
            xerr=_spread(ranked),
            color=[colours[model] for model in ranked["model"]],
            error_kw={"elinewidth": 0.9, "capsize": 2.5, "capthick": 0.9},
        )
        for place, (bar, (_, row)) in enumerate(zip(bars, ranked.iterrows(), strict=True)):
            speedup = labels.format_speedup(row["speedup"])
            text = labels.format_number(row["median_ms"]) + (f"  ({speedup})" if speedup else "")
            end = max(row["median_ms"], row["high_ms"])
            weight = "bold" if place == 0 and not row["caveat"] else "normal"
            axes.annotate(text, (end, place), (5, 0), textcoords="offset points", va="center", size=9, weight=weight)
            if row["caveat"]:
                bar.set(hatch="///", edgecolor="white", linewidth=0)
        axes.set_yticks(range(len(ranked)), [_name(row) for _, row in ranked.iterrows()])
        axes.set(xlabel="time (ms)", ylim=(most - 0.4, -0.6))
        axes.set_xlim(0, 1.36 * max(ranked["median_ms"].max(), ranked["high_ms"].max()))
        axes.tick_params(axis="y", length=0)
        axes.grid(axis="x", color="0.92")

    baselines = labels.baselines(rows)
    key = "Median and range of the rounds" + (f"; speed-up over {baselines} in brackets" if baselines else "")
    _caption(figure, rows, swept=None, notes=[key, *left_out])
    return figure


def sweep_lines(rows: pd.DataFrame, swept: str, left_out: list[str], colours: Colours) -> Figure:
    """Each model's time against one size, with the range of its rounds as a band."""
    figure, panels = _panels(rows, height=4.6, legend_width=1.6)
    sizes = sorted(rows[swept].unique())
    # The colour shows the implementation, and the marker shows its baseline.
    markers = dict(zip(rows["baseline"].unique(), itertools.cycle("os^Dv<>")))
    lines = {}
    for launch, axes in panels.items():
        for own in labels.split(rows[rows["launch"] == launch], ["model"]):
            first = own.iloc[0]
            points = own.set_index(swept).reindex(sizes)  # a size without a time leaves a gap
            colour, style = colours[first["model"]], markers[first["baseline"]] + ("--" if first["caveat"] else "-")
            (lines[_name(first)],) = axes.plot(sizes, points["median_ms"], style, color=colour, ms=4)
            axes.fill_between(sizes, points["low_ms"], points["high_ms"], color=colour, alpha=0.18, linewidth=0)
        axes.set(xscale="log", yscale="log", xlabel=_AXIS_TITLES[swept], ylabel="time (ms)")
        ticks = sizes[:: 1 + len(sizes) // 10]
        axes.set_xticks(ticks, map(str, ticks))
        axes.yaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
        axes.yaxis.set_major_formatter("{x:g}")
        axes.minorticks_off()
        axes.grid(color="0.92")
    figure.legend(lines.values(), lines.keys(), loc="outside right center", frameon=False)
    _caption(figure, rows, swept, notes=["Median and range of the rounds", *left_out])
    return figure


def _panels(rows: pd.DataFrame, height: float, legend_width: float = 0) -> tuple[Figure, dict[str, Axes]]:
    launches = labels.launches_in(rows)
    figure = Figure(figsize=(2.6 + 4.4 * len(launches) + legend_width, height), layout="constrained")
    panels = dict(zip(launches, figure.subplots(1, len(launches), squeeze=False)[0], strict=True))
    for launch, axes in panels.items():
        axes.set_title(labels.LAUNCH_TITLES[launch], loc="left", size=10, weight="bold")
        axes.spines[["top", "right"]].set_visible(False)
        axes.set_axisbelow(True)
    return figure, panels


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
