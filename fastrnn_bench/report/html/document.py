"""The HTML report: one file, with no script and nothing to fetch. report.html is its template."""

import base64
from collections.abc import Iterator
from dataclasses import replace

import jinja2
import pandas as pd

from fastrnn_bench.report import labels, noise
from fastrnn_bench.report.figures.heat_map import background, ink
from fastrnn_bench.report.html import trends
from fastrnn_bench.report.html.cases import newest_rows, shapes
from fastrnn_bench.report.html.setups import by_plugins
from fastrnn_bench.report.page import TextTable
from fastrnn_bench.report.plots import encode, sweep_figures
from fastrnn_bench.report.scoreboard import Scoreboard, boards
from fastrnn_bench.report.verdict import verdict_page
from fastrnn_bench.results.folder import MACHINE_COLUMNS
from fastrnn_bench.results.load import SERIES
from fastrnn_bench.results.regression.gate import CannotJudge, Judgement, judge
from fastrnn_bench.results.regression.history import History
from fastrnn_bench.results.regression.policy import Policy
from fastrnn_bench.results.regression.timeline import timeline


def html_report(history: History, policy: Policy) -> str:
    devices, history = history.results["device_name"].unique(), by_plugins(history)
    results = history.results
    current = newest_rows(results)
    runs = _runs_with(current, results)
    judgement, all_shapes = _last_verdict(history, policy), shapes(pd.concat(runs), current)
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.globals.update(background=background, ink=ink, zip=zip)
    return templates.get_template("report.html").render(
        runs=results["run_id"].nunique(),
        dates=list(dict.fromkeys(f"{moment:%Y-%m-%d}" for moment in results["timestamp"].agg(["min", "max"]))),
        devices=devices,
        verdict=list(verdict_page(judgement)) if judgement else [],
        passed=judgement and judgement.passed,
        scoreboards=list(_scoreboards(runs, current)),
        headline=max(all_shapes, key=lambda shape: (bool(shape.fastest), shape.models)),
        shapes=all_shapes,
        noise_key=noise.key(current),
        sweeps=[
            (figure.get_suptitle(), base64.b64encode(encode(figure, "svg")).decode())
            for figure in sweep_figures(runs, current)
        ],
        trends=trends.trends(timeline(history, policy)),
        chart=(trends.WIDTH, trends.HEIGHT),
        machines=[_machine(run.iloc[0], history) for run in runs],
    )


def _runs_with(current: pd.DataFrame, results: pd.DataFrame) -> list[pd.DataFrame]:
    """Each whole run that has a current row, the newest first."""
    rows = results[results["run_id"].isin(current["run_id"])].drop_duplicates(["run_id", *SERIES])
    runs = labels.split(rows, ["run_id", "device_name"])
    return sorted(runs, key=lambda run: run["timestamp"].iloc[0], reverse=True)


def _scoreboards(runs: list[pd.DataFrame], current: pd.DataFrame) -> Iterator[Scoreboard]:
    """Those that no later run has wholly replaced. The one with the most ratios comes first."""
    keys = ["run_id", *SERIES]
    found = (board for run in runs for board in boards(run) if len(board.rows[keys].merge(current[keys])))
    yield from sorted(found, key=lambda board: -len(board.rows))


def _last_verdict(history: History, policy: Policy) -> Judgement | None:
    """The gate's, on the newest run. A report may cover unrelated runs, so only those that share a series count.

    A run that lacks most of their series is no night of the same job, and gets no verdict.
    """
    results = history.results
    run_id = results["run_id"].iloc[results["timestamp"].argmax()]
    related = results[["run_id", *SERIES]].merge(results.loc[results["run_id"] == run_id, SERIES])["run_id"]
    try:
        judgement = judge(run_id, replace(history, results=results[results["run_id"].isin(related)]), policy)
    except CannotJudge:
        return None
    verdicts = judgement.rows["verdict"]
    return None if (verdicts[verdicts != "new"] == "vanished").mean() > 0.5 else judgement


def _machine(row: pd.Series, history: History) -> TextTable:
    described = history.descriptions.get(row["run_id"], {}).get("machine", {})
    facts = described | {name: row[name] for name in (*MACHINE_COLUMNS, "commit")}
    cells = [[name.replace("_", " "), str(value)] for name, value in facts.items() if value]
    return TextTable(f"Run {row['run_id']}", [], cells, numbers=range(0))
