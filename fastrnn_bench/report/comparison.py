"""Two runs side by side, as tables."""

from collections.abc import Iterator

import pandas as pd

from fastrnn_bench.report import labels, wording
from fastrnn_bench.report.page import Block, Heading, TextTable
from fastrnn_bench.results.schema import CASE


def comparison_page(old: pd.DataFrame, new: pd.DataFrame, compared: pd.DataFrame) -> Iterator[Block]:
    yield Heading(wording.verdict_counts(compared["verdict"].replace("noisy", "too noisy to tell")))
    for name, run in (("old", old.iloc[0]), ("new", new.iloc[0])):
        yield f"{name}: {run['run_id']} on {run['device_name']}, torch {run['torch_version']}"
    for case in labels.split(compared, ["group", *CASE]):
        yield TextTable(
            f"{case['group'].iloc[0]}: {wording.case(case.iloc[0])}",
            ["model", "phase", "launch", "old ms", "new ms", "change", "verdict"],
            [_cells(row) for _, row in case.iterrows()],
            numbers=range(3, 6),
        )
    yield from labels.caveats(compared)


def _cells(row: pd.Series) -> list[str]:
    times = [
        wording.number(row[f"{side}_ms"]) or row[f"{side}_status"].replace("ok", "no time") for side in ("old", "new")
    ]
    return [labels.model_label(row), row["phase"], row["launch"], *times, wording.change(row["ratio"]), row["verdict"]]
