"""Each series over time, laid out for the HTML report's small charts. Matplotlib would take minutes over hundreds."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from fastrnn_bench.report import labels, wording
from fastrnn_bench.results.regression.verdicts import FAILING

WIDTH, HEIGHT = 240, 70
MAX_NIGHTS = 365  # more than a chart has pixels


@dataclass(frozen=True)
class Mark:
    x: float
    y: float
    verdict: str
    about: str


@dataclass(frozen=True)
class Trend:
    title: str
    failing: bool
    latest: str
    times: str  # the points of a polyline
    limits: str
    marks: list[Mark]
    y_labels: tuple[str, str]  # top, bottom
    x_labels: tuple[str, str]


def trends(judged: pd.DataFrame) -> dict[str, list[Trend]]:
    """By case, for each series of a timeline that has a time and more than one run. Those that fail come first."""
    cases: dict[str, list[Trend]] = {}
    for nights in labels.split(judged.groupby("series").tail(MAX_NIGHTS), ["series"]):
        described = nights[nights["group"] != ""]  # a night that is known only from its acceptance has no group
        if len(nights) > 1 and len(described) and nights["time_ms"].notna().any():
            cases.setdefault(wording.case_title(described.iloc[-1]), []).append(_trend(nights, described.iloc[-1]))
    return {case: sorted(own, key=lambda trend: not trend.failing) for case, own in cases.items()}


def _trend(nights: pd.DataFrame, about: pd.Series) -> Trend:
    times, last = nights["time_ms"], nights.iloc[-1]
    bottom, top = 0.95 * times.min(), max(1.05 * times.max(), 1.1 * times.min())
    x = pd.Series(np.linspace(0, WIDTH, len(nights)), nights.index).round(1)
    y, limit = ((HEIGHT * (top - ms) / (top - bottom)).clip(0, HEIGHT).round(1) for ms in (times, nights["limit_ms"]))

    marked = nights.assign(x=x, y=y.fillna(HEIGHT))[nights["verdict"].isin([*FAILING, "accepted", "cleared"])]
    return Trend(
        title=f"{labels.model_label(about)}, {about['phase']}, {about['launch']}",
        failing=last["verdict"] in FAILING,
        latest=f"{labels.format_number(last['time_ms'])} ms" if pd.notna(last["time_ms"]) else last["verdict"],
        times=_points(x, y),
        limits=_points(x, limit),
        marks=[Mark(row["x"], row["y"], row["verdict"], _about(row)) for _, row in marked.iterrows()],
        y_labels=(labels.format_number(top), labels.format_number(bottom)),
        x_labels=(f"{nights['timestamp'].iloc[0]:%Y-%m-%d}", f"{last['timestamp']:%Y-%m-%d}"),
    )


def _points(x: pd.Series, y: pd.Series) -> str:
    return " ".join(f"{across:g},{down:g}" for across, down in zip(x[y.notna()], y.dropna(), strict=True))


def _about(row: pd.Series) -> str:
    parts = [row["verdict"], wording.change(row["time_ms"] / row["level_ms"]), wording.detail(row), row["commit"][:10]]
    return f"{row['timestamp']:%Y-%m-%d}: {', '.join(filter(None, parts))}"
