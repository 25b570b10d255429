"""The HTML report: one file, with no script and nothing to fetch. report.html is its template."""

import base64
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import jinja2
import pandas as pd
from matplotlib.colors import to_hex

from fastrnn_bench.report import labels, wording
from fastrnn_bench.report.figures.colours import assign_colours
from fastrnn_bench.report.html import trends
from fastrnn_bench.report.page import TextTable
from fastrnn_bench.report.plots import encode, newest, overview_figures
from fastrnn_bench.report.verdict import verdict_page
from fastrnn_bench.results.folder import MACHINE_COLUMNS
from fastrnn_bench.results.load import SERIES
from fastrnn_bench.results.regression.gate import CannotJudge, Judgement, judge
from fastrnn_bench.results.regression.history import History
from fastrnn_bench.results.regression.policy import Policy
from fastrnn_bench.results.regression.timeline import timeline


@dataclass(frozen=True)
class _Case:
    title: str
    date: str
    rankings: dict[str, dict[str, list[dict[str, Any]]]]  # by phase, the most work first, and by launch mode
    baselines: str
    memory: TextTable
    errors: TextTable
    notes: list[str]


def html_report(history: History, policy: Policy) -> str:
    results = history.results
    current = newest(results)
    judgement = _last_verdict(history, policy)
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return templates.get_template("report.html").render(
        runs=results["run_id"].nunique(),
        dates=list(dict.fromkeys(f"{moment:%Y-%m-%d}" for moment in results["timestamp"].agg(["min", "max"]))),
        devices=results["device_name"].unique(),
        verdict=list(verdict_page(judgement)) if judgement else [],
        cases=[_case(rows) for rows in labels.split(current, labels.COMPARISON_GROUP)],
        colours={model: to_hex(colour) for model, colour in assign_colours(current["model"]).items()},
        sweeps=[
            (figure.get_suptitle(), base64.b64encode(encode(figure, "svg")).decode())
            for figure in overview_figures(results)
        ],
        trends=trends.trends(timeline(history, policy)),
        chart=(trends.WIDTH, trends.HEIGHT),
        machines=list(_machines(current, history)),
        labels=labels,
    )


def _last_verdict(history: History, policy: Policy) -> Judgement | None:
    """The gate's, on the newest run. A report may cover unrelated runs, so only those that share a series count."""
    results = history.results
    run_id = results["run_id"].iloc[results["timestamp"].argmax()]
    related = results[["run_id", *SERIES]].merge(results.loc[results["run_id"] == run_id, SERIES])["run_id"]
    try:
        return judge(run_id, replace(history, results=results[results["run_id"].isin(related)]), policy)
    except CannotJudge:
        return None


def _case(rows: pd.DataFrame) -> _Case:
    timed = labels.rankable(rows)
    rankings = {
        phase: {launch: _bars(own[own["launch"] == launch]) for launch in reversed(labels.launches_in(own))}
        for phase in reversed(labels.phases_in(timed))
        for own in [timed[timed["phase"] == phase]]
    }
    remarks = rows[(rows["status"] != "ok") | (rows["message"] != "")]
    problems = (f"{row['model']}: {wording.status(row)}" for _, row in remarks.iterrows())
    return _Case(
        title=wording.case_title(rows.iloc[0]),
        date=f"{rows['timestamp'].iloc[0]:%Y-%m-%d %H:%M} UTC",
        rankings=rankings,
        baselines=labels.baselines(rows),
        memory=_by_phase(rows, "peak_mem_mb", labels.format_number),
        errors=_by_phase(rows, "rel_error", "{:.1e}".format),
        notes=[*wording.footnotes(rows), *dict.fromkeys(problems)],
    )


def _bars(rows: pd.DataFrame) -> list[dict[str, Any]]:
    longest = rows["median_ms"].max()
    return [
        {"row": row, "percent": round(100 * row["median_ms"] / longest, 1)}
        for _, row in labels.fastest_first(rows).iterrows()
    ]


def _by_phase(rows: pd.DataFrame, column: str, spell: Callable[[float], str]) -> TextTable:
    """Each model's worst over the launch modes."""
    rows = rows[rows[column].notna()]
    phases = labels.phases_in(rows)
    cells = []
    for own in labels.split(rows, ["model"]):
        worst = own.groupby("phase")[column].max()
        cells.append(
            [labels.model_label(own.iloc[0]), *(spell(worst[name]) if name in worst else "" for name in phases)]
        )
    return TextTable(
        wording.case_title(rows.iloc[0]) if cells else "", ["model", *phases], cells, range(1, len(phases) + 1)
    )


def _machines(current: pd.DataFrame, history: History) -> Iterator[TextTable]:
    for _, row in current.drop_duplicates(["run_id", "device_name"]).iterrows():
        facts = history.descriptions.get(row["run_id"], {}).get("machine", {}) | {
            name: row[name] for name in (*MACHINE_COLUMNS, "commit")
        }
        cells = [[name.replace("_", " "), str(value)] for name, value in facts.items() if value]
        yield TextTable(f"Run {row['run_id']}", [], cells, numbers=range(0))
