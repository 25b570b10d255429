"""One contender against its baseline over many cases: each speed-up, their geometric mean, and the worst.

A run has a scoreboard if at least three named cases each hold one contender and its baseline, at the same precisions.
Cases at other precisions are left out, because they would bias the mean, and a note names them. The contender of a
registered cell is its fused model.
"""

import statistics
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain
from typing import NamedTuple

import pandas as pd

from fastrnn_bench.report import labels
from fastrnn_bench.report.page import Block, Heading, TextTable
from fastrnn_bench.results.schema import CASE

MIN_CASES = 3
MAX_NAMES = 4
FALLBACK_MARK = "†"

_OF_BASELINE = ("status", "peak_mem_mb", "rel_error")
_LINE = ["run_id", "device_name", "case_name", "model", *(name for name in CASE if name != "precision")]


class Panel(NamedTuple):
    """One phase and launch mode of a scoreboard. The lists are by case, and then by precision."""

    title: str
    ratios: list[list[float]]
    texts: list[list[str]]
    mean: str  # the geometric one. It is blank if there is no ratio, and so is `worst`
    worst: str
    counted: str  # how many ratios the mean includes, such as "5 of 6" if one is missing


@dataclass(frozen=True)
class Scoreboard:
    """The contenders' rows, with some more columns.

    `line` numbers the cases. `row_index` and `row_index_baseline` locate the pair's two rows in the results.
    """

    rows: pd.DataFrame
    other_cases: list[str]  # of the same run

    @property
    def title(self) -> str:
        models, baselines = (_names(self.rows[column]) for column in ("model", "baseline"))
        return f"Speed-up of {models} over {baselines}, on {self.rows['device_name'].iloc[0]}"

    @property
    def precisions(self) -> list[str]:
        return list(self.rows["precision"].unique())

    def phases(self) -> Iterator["Scoreboard"]:
        """A board for each phase, the most work first."""
        for phase in reversed(labels.phases_in(self.rows)):
            yield replace(self, rows=self.rows[self.rows["phase"] == phase])

    @property
    def phase_title(self) -> str:
        """For a board of one phase."""
        return labels.PHASE_TITLES[self.rows["phase"].iloc[0]]

    def lines(self) -> pd.DataFrame:
        """One row of each case, by `line`."""
        return self.rows.drop_duplicates("line").set_index("line")

    def shapes(self) -> list[str]:
        return [", ".join(labels.shape_parts(row)) for _, row in self.lines().iterrows()]

    def panels(self) -> dict[str, Panel]:
        """By launch mode, for a board of one phase."""
        return {launch: self._panel(launch) for launch in labels.launches_in(self.rows)}

    def _panel(self, launch: str) -> Panel:
        rows = self.rows[self.rows["launch"] == launch]
        rows = rows.assign(text=rows.apply(_cell, axis=1))
        ratios, texts = (
            rows.pivot(index="line", columns="precision", values=name).reindex(
                self.lines().index, columns=self.precisions
            )
            for name in ("speedup", "text")
        )
        known = rows["speedup"].dropna()
        return Panel(
            title=labels.LAUNCH_TITLES[launch],
            ratios=ratios.to_numpy().tolist(),
            texts=texts.astype(object).fillna("").to_numpy().tolist(),
            mean=labels.format_speedup(statistics.geometric_mean(known)) if len(known) else "",
            worst=labels.format_speedup(known.min()),
            counted=str(len(known)) if len(known) == ratios.size else f"{len(known)} of {ratios.size}",
        )

    def notes(self) -> list[str]:
        notes = []
        if backends := ", ".join(self.rows.loc[self.rows["fell_back"], "backend"].unique()):
            notes.append(f"{FALLBACK_MARK} Fell back to {backends}. It is included in the mean")
        if self.other_cases:
            notes.append(f"Left out, for having other precisions, phases or models: {', '.join(self.other_cases)}")
        return notes


def boards(results: pd.DataFrame) -> Iterator[Scoreboard]:
    rows = _contenders(labels.with_ranking(results))
    rows = rows.assign(line=rows.groupby(_LINE, sort=False).ngroup())
    rows = rows.assign(grid=rows.groupby("line")["precision"].transform(lambda own: " ".join(sorted(set(own)))))
    for part in labels.split(rows, ["run_id", "device_name", "grid"]):
        part = part[part.groupby("phase")["case_name"].transform("nunique") >= MIN_CASES]
        if part["speedup"].notna().any():
            names = results.loc[results["run_id"] == part["run_id"].iloc[0], "case_name"]
            yield Scoreboard(part, list(names[~names.isin(["", *part["case_name"]])].unique()))


def scoreboard_page(board: Scoreboard) -> Iterator[Block]:
    yield Heading(f"\n{board.title}")
    yield _speedups(next(board.phases()))
    yield from board.notes()
    summaries = [_summary(phase, launch) for phase in board.phases() for launch in phase.panels()]
    header = ["phase", "launch", "ratios", "geometric\nmean", "worst", "at", "most\nmemory", "most\nerror"]
    yield TextTable("Over all cases, with memory and error relative to the baseline's", header, summaries, range(2, 8))


def line_names(board: Scoreboard) -> list[str]:
    """Each case's name. Lines with the same name also get the details in which they differ."""
    lines = board.lines()
    names = []
    for _, row in lines.iterrows():
        same_name = lines[lines["case_name"] == row["case_name"]]
        shared = set.intersection(*(set(_details(other)) for _, other in same_name.iterrows()))
        names.append(" ".join([row["case_name"], *(part for part in _details(row) if part not in shared)]).strip())
    return names


def _names(models: pd.Series) -> str:
    """Many names with the same ending are shortened to a pattern, such as *_triton."""
    names = models.unique()
    endings = {name.rpartition("_")[2] for name in names}
    return f"*_{endings.pop()}" if len(names) > MAX_NAMES and len(endings) == 1 else ", ".join(names)


def _details(row: pd.Series) -> list[str]:
    return [row["model"], *labels.shape_parts(row), row["variant"]]


def _contenders(results: pd.DataFrame) -> pd.DataFrame:
    group = [*labels.COMPARISON_GROUP, "case_name", "baseline"]
    rows = results[(results["case_name"] != "") & (results["baseline"] != "")]
    is_baseline = rows["model"] == rows["baseline"]
    contenders, baselines = rows[~is_baseline], rows[is_baseline]
    is_loop_of_cell = contenders["baseline"].str.endswith("_compile") & contenders["model"].str.endswith(
        ("_py", "_jit")
    )
    contenders = contenders[~is_loop_of_cell]
    contenders = contenders[contenders.groupby(group)["model"].transform("nunique") == 1]
    key = [*group, "launch", "phase"]
    contenders, baselines = (
        part.reset_index(names="row_index") for part in (contenders, baselines[[*key, *_OF_BASELINE]])
    )
    both = contenders.merge(baselines, "left", on=key, suffixes=("", "_baseline"))
    compared = both["speedup"].notna()
    return both.assign(
        fell_back=[labels.used_fallback(row) for _, row in both.iterrows()],
        memory_ratio=(both["peak_mem_mb"] / both["peak_mem_mb_baseline"]).where(compared),
        error_ratio=(both["rel_error"] / both["rel_error_baseline"]).where(compared & (both["rel_error_baseline"] > 0)),
    )


def _cell(row: pd.Series) -> str:
    if pd.notna(row["speedup"]):
        return labels.format_speedup(row["speedup"]) + FALLBACK_MARK * bool(row["fell_back"])
    if row["status"] != "ok":
        return str(row["status"])
    if row["status_baseline"] != "ok":
        return f"baseline {'missing' if pd.isna(row['status_baseline']) else row['status_baseline']}"
    if pd.isna(row["rel_error"]):
        return "unchecked"
    return "wrong elsewhere"  # one of the two, in another phase or launch mode


def _speedups(board: Scoreboard) -> TextTable:
    panels = board.panels()
    header = [f"{launch}\n{precision}" for launch in panels for precision in board.precisions]
    texts = (panel.texts for panel in panels.values())
    rows = [[name, *chain(*cells)] for name, *cells in zip(line_names(board), *texts, strict=True)]
    return TextTable(board.phase_title, ["case", *header], rows, range(1, len(header) + 1))


def _summary(board: Scoreboard, launch: str) -> list[str]:
    rows, panel = board.rows[board.rows["launch"] == launch], board.panels()[launch]
    names = dict(zip(board.lines().index, line_names(board), strict=True))
    worst = rows.sort_values("speedup").iloc[0]
    where = f"{names[worst['line']]} {worst['precision']}" if pd.notna(worst["speedup"]) else ""
    most = (labels.format_speedup(rows[column].max()) for column in ("memory_ratio", "error_ratio"))
    return [worst["phase"], launch, panel.counted, panel.mean, panel.worst, where, *most]
