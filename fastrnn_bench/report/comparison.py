"""Two runs side by side: a count of the verdicts, the rows that changed, and then the other shared rows."""

from collections.abc import Iterator, Sequence

import pandas as pd

from fastrnn_bench.report import labels, wording
from fastrnn_bench.report.page import Block, Heading, TextTable
from fastrnn_bench.results.schema import CASE


def run_title(run: pd.DataFrame, name: str) -> str:
    return f"{name}, on {run['device_name'].iloc[0]} with torch {run['torch_version'].iloc[0]}"


def comparison_page(titles: Sequence[str], compared: pd.DataFrame) -> Iterator[Block]:
    """`titles` name the old run and the new one."""
    only = {"old": compared[compared["new_status"] == "absent"], "new": compared[compared["old_status"] == "absent"]}
    shared = compared.drop([*only["old"].index, *only["new"].index])
    had_time, has_time = shared["old_ms"].notna(), shared["new_ms"].notna()
    verdict = shared["verdict"].mask(had_time & ~has_time, "broken").mask(~had_time & has_time, "fixed")
    shared = shared.assign(verdict=verdict)

    counts = wording.verdict_counts(verdict.replace("noisy", "too noisy to tell"))
    yield Heading(f"{len(shared)} shared row{'s' * (len(shared) != 1)}: {counts}")
    for (side, rows), title in zip(only.items(), titles, strict=True):
        yield f"{side}: {title}"
        if len(rows):
            yield f"Only in the {side} run: {len(rows)} row{'s' * (len(rows) != 1)} of {wording.models(rows)}."

    changed = verdict.isin(["broken", "slower", "faster", "fixed"])
    worst_first = shared["ratio"].mask(verdict == "broken", float("inf"))[changed].sort_values(ascending=False).index
    for title, rows in ("Changed", shared.loc[worst_first]), ("No clear change", shared[~changed]):
        for case in labels.split(rows, ["group", *CASE]):
            yield TextTable(
                f"{title}: {case['group'].iloc[0]}, {wording.case(case.iloc[0])}",
                ["model", "phase", "launch", "old ms", "new ms", "change", "verdict"],
                [_cells(row) for _, row in case.iterrows()],
                numbers=range(3, 6),
            )
    yield from labels.caveats(shared)


def _cells(row: pd.Series) -> list[str]:
    times = [
        labels.format_number(row[f"{side}_ms"]) or row[f"{side}_status"].replace("ok", "no time")
        for side in ("old", "new")
    ]
    return [labels.model_label(row), row["phase"], row["launch"], *times, wording.change(row["ratio"]), row["verdict"]]
