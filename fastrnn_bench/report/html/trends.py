"""Each series over time, laid out for the HTML report's small charts. Matplotlib would take minutes over hundreds."""

from types import SimpleNamespace

import numpy as np
import pandas as pd

from fastrnn_bench.report import labels, wording
from fastrnn_bench.report.provenance import provenance
from fastrnn_bench.report.quantities import MEMORY, TIME, Quantity
from fastrnn_bench.results.regression.timeline import with_separate_verdicts
from fastrnn_bench.results.regression.verdicts import FAILING
from fastrnn_bench.results.threshold import MEMORY_SLACK_MB

WIDTH, HEIGHT = 240, 70
MAX_NIGHTS = 365  # more than a chart has pixels


def trends(judged: pd.DataFrame) -> list[SimpleNamespace]:
    """By case, for each series of a timeline that has a time and more than one run. Those that fail come first.

    A series whose peak memory has changed gets a second chart, of that.
    """
    charts: dict[str, list[SimpleNamespace]] = {}
    runs: dict[str, list[pd.DataFrame]] = {}
    for nights in labels.split(with_separate_verdicts(judged.groupby("series").tail(MAX_NIGHTS)), ["series"]):
        described = nights[nights["group"] != ""]  # a night that is known only from its acceptance has no group
        if len(nights) > 1 and len(described) and nights["time_ms"].notna().any():
            about, memory = described.iloc[-1], nights["memory_mb"]
            quantities = [TIME, MEMORY] if memory.max() - memory.min() > MEMORY_SLACK_MB else [TIME]
            title = wording.case_title(about)
            charts.setdefault(title, []).extend(_trend(nights, about, each) for each in quantities)
            runs.setdefault(title, []).append(described)
    for own in charts.values():
        own.sort(key=lambda trend: not trend.failing)
    return [
        SimpleNamespace(title=title, provenance=provenance(pd.concat(runs[title]).sort_index()), trends=own)
        for title, own in charts.items()
    ]


def _trend(nights: pd.DataFrame, about: pd.Series, quantity: Quantity) -> SimpleNamespace:
    values, verdicts = nights[quantity.value], nights[quantity.verdict]
    bottom, top = 0.95 * values.min(), max(1.05 * values.max(), 1.1 * values.min())
    x = pd.Series(np.linspace(0, WIDTH, len(nights)), nights.index).round(1)
    y, limit = (
        (HEIGHT * (top - line) / (top - bottom)).clip(0, HEIGHT).round(1) for line in (values, nights[quantity.limit])
    )

    marked = nights.assign(x=x, y=y.fillna(HEIGHT))[verdicts.isin([*FAILING, "accepted", "cleared"])]
    latest = labels.format_number(values.iloc[-1])
    return SimpleNamespace(
        title=f"{labels.model_label(about)}, {about['phase']}, {about['launch']}" + ", memory" * (quantity is MEMORY),
        failing=verdicts.iloc[-1] in FAILING,
        latest=f"{latest} {quantity.unit}" if latest else verdicts.iloc[-1],
        values=_points(x, y),
        limits=_points(x, limit),
        marks=[(row["x"], row["y"], row[quantity.verdict], _about(row, quantity)) for _, row in marked.iterrows()],
        y_labels=(labels.format_number(top), labels.format_number(bottom)),
        x_labels=(f"{nights['timestamp'].iloc[0]:%Y-%m-%d}", f"{nights['timestamp'].iloc[-1]:%Y-%m-%d}"),
    )


def _points(x: pd.Series, y: pd.Series) -> str:
    """Those of a polyline."""
    return " ".join(f"{across:g},{down:g}" for across, down in zip(x[y.notna()], y.dropna(), strict=True))


def _about(row: pd.Series, quantity: Quantity) -> str:
    change = wording.change(row[quantity.value] / row[quantity.level])
    parts = [row[quantity.verdict], change, quantity.detail(row), row["commit"][:10]]
    return f"{row['timestamp']:%Y-%m-%d}: {', '.join(filter(None, parts))}"
