"""The report's rankings: by shape and run, with a shape's precisions side by side. report.html reads them."""

from collections.abc import Iterator
from dataclasses import dataclass
from types import SimpleNamespace

import pandas as pd
from matplotlib.colors import to_hex

from fastrnn_bench.report import labels, noise, wording
from fastrnn_bench.report.figures.colours import assign_colours
from fastrnn_bench.report.page import TextTable
from fastrnn_bench.report.provenance import provenance
from fastrnn_bench.results.load import SERIES
from fastrnn_bench.results.schema import CASE, PRECISIONS

_SHAPE = ["device_name", "group", *(name for name in CASE if name != "precision")]


@dataclass(frozen=True)
class Cell:
    text: str = ""  # the time, or why there is none
    spread: str = ""
    speedup: str = ""
    rank: str = ""
    percent: float = 0  # the length of its bar
    is_fastest: bool = False


def newest_rows(results: pd.DataFrame) -> pd.DataFrame:
    """The last row of each series, in the order in which the series first appear."""
    results = results.reset_index(drop=True)
    ordered = results.assign(series=results.groupby(SERIES, sort=False).ngroup()).sort_values(
        "timestamp", kind="stable"
    )
    return ordered.drop_duplicates("series", keep="last").sort_values("series")


def shapes(runs: pd.DataFrame, current: pd.DataFrame) -> list[SimpleNamespace]:
    """`current` holds the `newest_rows` of those whole runs. The shapes of a group stay together.

    A ranking holds one run's rows, so that its times fit its speed-ups. An earlier run keeps the rankings in which it
    has a row that no later run repeats.
    """
    rows = noise.with_noise(runs.reset_index(drop=True))
    colours = {model: to_hex(colour) for model, colour in assign_colours(rows).items()}
    rows = rows.assign(colour=rows["model"].map(colours), time_ms=labels.rankable(rows)["median_ms"])
    ranking = ["run_id", *_SHAPE, "launch", "phase"]
    rows = current[ranking].drop_duplicates().merge(rows)
    parts = (
        part
        for group in labels.split(rows, _SHAPE[:2])
        for shape in labels.split(group, _SHAPE)
        for part in labels.split(shape.sort_values("timestamp", ascending=False, kind="stable"), ["run_id"])
    )
    return [_shape(f"case-{number}", part) for number, part in enumerate(parts, 1)]


def _shape(anchor: str, rows: pd.DataFrame) -> SimpleNamespace:
    first = rows.iloc[0]
    timed = rows[rows["time_ms"].notna()]
    # A phase in which nothing has a time comes last.
    order = dict.fromkeys([*reversed(labels.phases_in(timed)), *reversed(labels.phases_in(rows))])
    phases = {labels.PHASE_TITLES[phase]: list(_rankings(rows[rows["phase"] == phase])) for phase in order}
    return SimpleNamespace(
        anchor=anchor,
        group=f"{first['group']} on {first['device_name']}",
        name=", ".join(filter(None, rows["case_name"].unique())),
        sizes=", ".join(filter(None, [*labels.shape_parts(first), first["variant"]])),
        run_id=first["run_id"],
        provenance=provenance(rows),
        models=rows["model"].nunique(),
        fastest=_fastest(timed),
        phases=phases,
        notes=list(dict.fromkeys(_notes(rows))),
    )


def _rankings(rows: pd.DataFrame) -> Iterator[SimpleNamespace]:
    """One for each launch mode of a phase. A section holds the models of one baseline."""
    for launch in reversed(labels.launches_in(rows)):
        own = rows[rows["launch"] == launch]
        precisions = [name for name in PRECISIONS if (own["precision"] == name).any()]
        # The precision with the most models decides their order, and a model's section is that of its first row.
        own = own.assign(peers=own.groupby("precision")["time_ms"].transform("count"), untimed=own["time_ms"].isna())
        own = own.sort_values(["untimed", "peers", "precision", "time_ms"], ascending=[True, False, True, True])
        own = own.assign(section=own.groupby("model")["rivals"].transform("first"))
        sections = sorted(
            labels.split(own, ["section"]), key=lambda part: (not part["section"].iloc[0], -part["model"].nunique())
        )
        yield SimpleNamespace(
            title=labels.LAUNCH_TITLES[launch],
            precisions=precisions,
            sections={labels.rivals_title(part["section"].iloc[0]): _lines(part, precisions) for part in sections},
            details=_details(pd.concat(lines for part in sections for lines in labels.split(part, ["model"]))),
        )


def _lines(rows: pd.DataFrame, precisions: list[str]) -> list[SimpleNamespace]:
    longest = rows["time_ms"].max()

    def cell(row: pd.Series) -> Cell:
        if pd.isna(row["time_ms"]):
            is_wrong_elsewhere = row["status"] == "ok" and row["median_ms"] > 0
            return Cell("wrong elsewhere" if is_wrong_elsewhere else row["status"].replace("ok", "no time"))
        return Cell(
            text=labels.format_number(row["time_ms"]),
            spread=row["spread"],
            rank=row["rank"],
            speedup=labels.format_speedup(row["speedup"]),
            percent=round(100 * row["time_ms"] / longest, 1),
            is_fastest=noise.is_first(row["rank"]),
        )

    lines = []
    for own in labels.split(rows, ["model"]):
        cells, first = {row["precision"]: cell(row) for _, row in own.iterrows()}, own.iloc[0]
        in_order = [cells.get(name, Cell()) for name in precisions]
        lines.append(SimpleNamespace(model=labels.model_label(first), colour=first["colour"], cells=in_order))
    return lines


def _details(rows: pd.DataFrame) -> TextTable:
    header = ["model", "precision", *labels.THROUGHPUT_TITLES.values(), "peak MiB", "rel. error", "backend"]
    cells = [
        [
            *(labels.model_label(row), row["precision"]),
            wording.large_number(row["tokens_per_s"]),
            *(labels.format_number(row[name]) for name in ("us_per_step", "tflops", "peak_mem_mb")),
            *("unchecked" if pd.isna(row["rel_error"]) else f"{row['rel_error']:.1e}", row["backend"]),
        ]
        for _, row in rows[rows["time_ms"].notna()].iterrows()
    ]
    return TextTable("", header, cells, numbers=range(2, len(header) - 1))


def _fastest(timed: pd.DataFrame) -> str:
    """The models that win a ranking in the phase that does the most work, with the range of their speed-ups."""
    ranked = timed[timed["rivals"] != ""]
    if ranked.empty:
        return ""
    ranked = ranked[ranked["phase"] == labels.phases_in(ranked)[-1]]
    ranked = ranked[ranked["launch"] == labels.launches_in(ranked)[-1]]
    winners = ranked[ranked["rank"].map(noise.is_first)].sort_values("time_ms")
    texts = []
    for own in labels.split(winners.sort_values("rivals", kind="stable"), ["model"]):
        speedups = own.loc[own["model"] != own["baseline"], "speedup"]
        ends = dict.fromkeys(labels.format_speedup(end) for end in (speedups.min(), speedups.max()))
        tied = "(tied)" * bool(own["rank"].str.endswith(noise.TIE_MARK).all())
        texts.append(" ".join(filter(None, [own["model"].iloc[0], " to ".join(ends), tied])))
    return ", ".join(texts)


def _notes(rows: pd.DataFrame) -> Iterator[str]:
    yield from wording.footnotes(rows)
    for _, row in rows[(rows["status"] != "ok") | (rows["message"] != "")].iterrows():
        yield f"{row['model']}: {wording.status(row)}"
