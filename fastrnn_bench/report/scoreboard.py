"""One contender against its baseline over many cases: each speed-up, their geometric mean, and the worst.

A run has a scoreboard if at least three named cases each hold a contender and its baseline, at the same precisions.
Cases at other precisions are left out, because they would bias the mean, and a note names them.
"""

import statistics
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import pandas as pd

from fastrnn_bench.report import contenders, labels
from fastrnn_bench.report.noise import with_noise
from fastrnn_bench.report.page import TextTable
from fastrnn_bench.report.provenance import provenance
from fastrnn_bench.results.baselines import is_loop
from fastrnn_bench.results.schema import CASE

MIN_CASES = 3
MAX_NAMES = 4
FALLBACK_MARK, TIE_MARK = "†", "≈"

_LINE = ["run_id", "device_name", "case_name", "model", *(name for name in CASE if name != "precision")]


class Panel(NamedTuple):
    """The speed-ups over one kind of rival, in one phase and launch mode. The lists are by case, then by precision."""

    launch: str
    over: str  # blank if the board has only its baseline
    pairs: pd.DataFrame
    ratios: list[list[float]]
    texts: list[list[str]]
    mean: str  # the geometric one. It is blank if there is no ratio, and so is `worst`
    worst: str
    counted: str  # how many ratios the mean includes, such as "5 of 6" if one is missing

    @property
    def title(self) -> str:
        return labels.LAUNCH_TITLES[self.launch] + (f", over {self.over}" if self.over else "")


@dataclass(frozen=True)
class Scoreboard:
    """Each frame holds pairs from `contenders`: a contender's row, and its rival's columns, which end in `_other`.

    `line` numbers the cases, and `row_index` locates a row in the results.
    """

    rows: pd.DataFrame  # against the baseline
    best: pd.DataFrame  # against cuDNN's best algorithm
    lost: pd.DataFrame  # against the other rivals that win
    other_cases: list[str]  # of the same run

    @property
    def title(self) -> str:
        baselines = _names(self.rows["baseline"])
        if self.is_of_steps and _endings(self.rows["baseline"])[1:]:
            baselines = "the fastest of torch's loops"
        return f"Speed-up of {_names(self.rows['model'])} over {baselines}, on {self.rows['device_name'].iloc[0]}"

    @property
    def provenance(self) -> str:
        return provenance(self.rows)

    @property
    def is_of_steps(self) -> bool:
        return all(map(is_loop, self.rows["baseline"], self.rows["group"]))

    @property
    def precisions(self) -> list[str]:
        return list(self.rows["precision"].unique())

    def phases(self) -> Iterator["Scoreboard"]:
        """A board for each phase, the most work first."""
        for phase in reversed(labels.phases_in(self.rows)):
            rows, best, lost = (pairs[pairs["phase"] == phase] for pairs in (self.rows, self.best, self.lost))
            yield replace(self, rows=rows, best=best, lost=lost)

    @property
    def phase_title(self) -> str:
        """For a board of one phase."""
        return labels.PHASE_TITLES[self.rows["phase"].iloc[0]]

    def lines(self) -> pd.DataFrame:
        """One row of each case, by `line`."""
        return self.rows.drop_duplicates("line").set_index("line")

    def names(self) -> dict[int, str]:
        """Each line's case name. Lines with the same name also get the details in which they differ."""
        lines, names = self.lines(), []
        for _, row in lines.iterrows():
            same_name = lines[lines["case_name"] == row["case_name"]]
            shared = set.intersection(*(set(_details(other)) for _, other in same_name.iterrows()))
            names.append(" ".join([row["case_name"], *(part for part in _details(row) if part not in shared)]).strip())
        return dict(zip(lines.index, names, strict=True))

    def backends(self) -> list[str]:
        """What each line's contender ran on."""
        by_line = self.rows.groupby("line", sort=False)["backend"].unique()
        return [", ".join(filter(None, backends)) for backends in by_line]

    def subtitles(self) -> list[str]:
        """Each line's shape and, for a step, its backend."""
        shapes = (labels.shape_parts(row) for _, row in self.lines().iterrows())
        parts = zip(shapes, self.backends(), strict=True)
        return [", ".join(filter(None, [*shape, backend * self.is_of_steps])) for shape, backend in parts]

    def panels(self) -> list[Panel]:
        """For a board of one phase. Within a launch mode, the baseline's comes first."""
        rivals = {"": self.rows}
        if self.best["speedup"].notna().any():
            is_torch_nn = self.rows["baseline"].str.endswith("cudnn").all()
            rivals = {"torch.nn" if is_torch_nn else "baseline": self.rows, "cuDNN's best": self.best}
        return [
            self._panel(launch, over, pairs[pairs["launch"] == launch])
            for launch in labels.launches_in(self.rows)
            for over, pairs in rivals.items()
        ]

    def _panel(self, launch: str, over: str, pairs: pd.DataFrame) -> Panel:
        ratios, texts = (
            pairs.assign(text=[_cell(pair) for _, pair in pairs.iterrows()])
            .pivot(index="line", columns="precision", values=name)
            .reindex(self.lines().index, columns=self.precisions)
            for name in ("speedup", "text")
        )
        known = pairs["speedup"].dropna()
        return Panel(
            launch=launch,
            over=over,
            pairs=pairs,
            ratios=ratios.to_numpy(float).tolist(),
            texts=texts.astype(object).fillna("").to_numpy().tolist(),
            mean=labels.format_speedup(statistics.geometric_mean(known)) if len(known) else "",
            worst=labels.format_speedup(known.min()),
            counted=str(len(known)) if len(known) == ratios.size else f"{len(known)} of {ratios.size}",
        )

    def losses(self) -> TextTable:
        """For a board of one phase. The table has no rows if no other rival wins."""
        names = self.names()
        cells = [
            [
                *(f"{names[pair['line']]} {pair['precision']}", pair["launch"], pair["model_other"]),
                *(f"{labels.format_number(pair[f'time_ms{of}'])} {pair[f'spread{of}']}" for of in ("_other", "")),
                _cell(pair),
            ]
            for _, pair in self.lost.iterrows()
        ]
        header = ["case", "launch", "rival", "its ms", "our ms", "speed-up"]
        return TextTable(f"Where another rival wins: {self.phase_title}", header, cells, range(3, 6))

    def notes(self) -> list[str]:
        notes = []
        if backends := ", ".join(self.rows.loc[self.rows["fell_back"], "backend"].unique()):
            notes.append(f"{FALLBACK_MARK} Fell back to {backends}. It is included in the mean")
        if any((pairs["is_tie"] & pairs["speedup"].notna()).any() for pairs in (self.rows, self.best, self.lost)):
            notes.append(f"{TIE_MARK} A tie: the ranges of the two rows' rounds overlap")
        if self.other_cases:
            notes.append(f"Left out, for having other precisions, phases or models: {', '.join(self.other_cases)}")
        return notes


def boards(results: pd.DataFrame) -> Iterator[Scoreboard]:
    rows = with_noise(results)
    rows = rows.assign(row_index=rows.index, time_ms=labels.rankable(rows)["median_ms"])
    own = contenders.contenders(rows)
    own = own.assign(line=own.groupby(_LINE, sort=False).ngroup())
    own = own.assign(grid=own.groupby("line")["precision"].transform(lambda each: " ".join(sorted(set(each)))))
    for part in labels.split(own, ["run_id", "device_name", "grid"]):
        part = part[part.groupby("phase")["case_name"].transform("nunique") >= MIN_CASES]
        if part["speedup"].notna().any():
            names = results.loc[results["run_id"] == part["run_id"].iloc[0], "case_name"]
            yield Scoreboard(
                rows=contenders.against_baseline(part, rows),
                best=contenders.against_cudnn_best(part, rows),
                lost=contenders.lost_to_rivals(part, rows),
                other_cases=list(names[~names.isin(["", *part["case_name"]])].unique()),
            )


def _names(models: pd.Series) -> str:
    """Many names with the same ending are shortened to a pattern, such as *_triton."""
    names, endings = models.unique(), _endings(models)
    return f"*_{endings[0]}" if len(names) > MAX_NAMES and len(endings) == 1 else ", ".join(names)


def _endings(models: pd.Series) -> list[str]:
    return list({name.rpartition("_")[2] for name in models})


def _details(row: pd.Series) -> list[str]:
    return [row["model"], *labels.shape_parts(row), row["variant"]]


def _cell(pair: pd.Series) -> str:
    if pd.notna(pair["speedup"]):
        speedup = labels.format_speedup(pair["speedup"])
        return TIE_MARK * bool(pair["is_tie"]) + speedup + FALLBACK_MARK * bool(pair["fell_back"])
    if pair["status"] != "ok":
        return str(pair["status"])
    if pd.isna(pair["status_other"]):
        return "baseline missing"
    if pair["status_other"] != "ok":
        return f"{'baseline' if pair['model_other'] == pair['baseline'] else 'rival'} {pair['status_other']}"
    if pd.isna(pair["rel_error"]) or pd.isna(pair["rel_error_other"]):
        return "unchecked"
    return "wrong elsewhere"  # one of the two, in another phase or launch mode
