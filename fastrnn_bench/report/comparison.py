"""Two runs side by side: a count of the verdicts, the rows that changed, and then the other shared rows."""

from collections.abc import Iterator, Sequence

import pandas as pd

from fastrnn_bench.report import labels, wording
from fastrnn_bench.report.page import Block, Heading, TextTable
from fastrnn_bench.results.schema import CASE

_MEMORY_CHANGES = ("more memory", "less memory")


def run_title(run: pd.DataFrame, name: str) -> str:
    return f"{name}, on {run['device_name'].iloc[0]} with torch {run['torch_version'].iloc[0]}"


def comparison_page(titles: Sequence[str], differences: Sequence[list[str]], compared: pd.DataFrame) -> Iterator[Block]:
    """`titles` name the old run and the new one, and `differences` are those of `provenance`."""
    only = {"old": compared[compared["new_status"] == "absent"], "new": compared[compared["old_status"] == "absent"]}
    shared = compared.drop([*only["old"].index, *only["new"].index])
    had_time, has_time = shared["old_ms"].notna(), shared["new_ms"].notna()
    verdict = shared["verdict"].mask(had_time & ~has_time, "broken").mask(~had_time & has_time, "fixed")
    shared = shared.assign(verdict=verdict)

    counts = wording.verdict_counts(verdict.replace("noisy", "too noisy to tell"))
    sized = shared.loc[shared["memory_verdict"] != "unmeasured", "memory_verdict"]
    yield Heading(f"{len(shared)} shared row{'s' * (len(shared) != 1)}: {counts}")
    if len(sized):
        yield f"Peak memory: {wording.verdict_counts(sized)}."
    for (side, rows), title in zip(only.items(), titles, strict=True):
        yield f"{side}: {title}"
        if len(rows):
            yield f"Only in the {side} run: {len(rows)} row{'s' * (len(rows) != 1)} of {wording.models(rows)}."
    if differences:
        yield TextTable("What differs between the runs", ["", "old", "new"], differences, numbers=range(0))

    time_change = shared["ratio"].where(verdict.isin(["slower", "faster"])).mask(verdict == "broken", float("inf"))
    memory_change = shared["memory_ratio"].where(shared["memory_verdict"].isin(_MEMORY_CHANGES))
    worst = pd.concat([time_change.mask(verdict == "fixed", 0), memory_change], axis=1).max(axis=1)
    worst_first = worst.dropna().sort_values(ascending=False, kind="stable").index
    figures = ["old\nms", "new\nms", "change", *["old\nMiB", "new\nMiB", "change"] * bool(len(sized))]
    for title, rows in ("Changed", shared.loc[worst_first]), ("No clear change", shared[worst.isna()]):
        for case in labels.split(rows, ["group", *CASE]):
            yield TextTable(
                f"{title}: {case['group'].iloc[0]}, {wording.case(case.iloc[0])}",
                ["model", "phase", "launch", *figures, "verdict"],
                [_cells(row, with_memory=bool(len(sized))) for _, row in case.iterrows()],
                numbers=range(3, 3 + len(figures)),
            )
    yield from labels.caveats(shared)


def _cells(row: pd.Series, with_memory: bool) -> list[str]:
    times = [
        labels.format_number(row[f"{side}_ms"]) or row[f"{side}_status"].replace("ok", "no time")
        for side in ("old", "new")
    ]
    memory = [*map(labels.format_number, (row["old_mb"], row["new_mb"])), wording.change(row["memory_ratio"])]
    figures = [*times, wording.change(row["ratio"]), *memory * with_memory]
    verdict = row["verdict"]
    if row["memory_verdict"] in _MEMORY_CHANGES:
        verdict = row["memory_verdict"] if verdict == "same" else f"{verdict}, {row['memory_verdict']}"
    return [labels.model_label(row), row["phase"], row["launch"], *figures, verdict]
