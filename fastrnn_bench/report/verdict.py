"""The gate's verdict, in words and tables."""

from collections.abc import Iterator

import pandas as pd

from fastrnn_bench.report import labels, wording
from fastrnn_bench.report.page import Block, Heading, TextTable
from fastrnn_bench.results.regression.causes import likely_causes
from fastrnn_bench.results.regression.gate import Judgement
from fastrnn_bench.results.regression.timeline import FAILING
from fastrnn_bench.results.schema import CASE

MAX_ROWS = 200  # GitHub drops a job summary beyond 1 MiB

_SHOWN = (*FAILING, "accepted", "cleared", "faster", "new")  # in this order


def verdict_page(judgement: Judgement) -> Iterator[Block]:
    rows, failures, nights = judgement.rows, judgement.failures, judgement.earlier["run_id"].nunique()
    if len(failures):
        yield Heading(
            f"FAIL: {len(failures)} of {len(rows)} series got worse ({', '.join(failures['model'].unique())})"
        )
    elif not judgement.passed:
        yield Heading("FAIL: nothing was measured")
    elif (rows["verdict"] == "accepted").any():
        yield Heading("PASS: the changes are accepted, and their baselines restart here")
    else:
        yield Heading("PASS: nothing got worse" if nights else "PASS: there is no history yet, so this run starts it")
    yield (
        f"Run {rows['run_id'].iloc[0]} against {nights} earlier run{'s' * (nights != 1)}, "
        f"at a threshold of {100 * judgement.threshold:g}%: {wording.verdict_counts(rows['verdict'])}."
    )
    if judgement.repeats is not None:
        yield "Suspects were measured again in fresh processes, and fail only where both repeats agreed."
    for cause, models in likely_causes(judgement).items():
        yield f"Suspect for {', '.join(models)}: {cause}."

    notable = pd.concat(rows[rows["verdict"] == verdict] for verdict in _SHOWN) if nights else failures
    for group in labels.split(notable[:MAX_ROWS], ["device_name", "group", *CASE]):
        yield TextTable(
            wording.case_title(group.iloc[0]),
            ["verdict", "model", "phase", "launch", "ms", "level", "limit", "change"],
            [_cells(row) for _, row in group.iterrows()],
            numbers=range(4, 8),
        )
        notes = ((row["model"], wording.detail(row)) for _, row in group.iterrows())
        yield from dict.fromkeys(f"{model}: {note}" for model, note in notes if note)
        yield from labels.caveats(group)
    if len(notable) > MAX_ROWS:
        yield f"{len(notable) - MAX_ROWS} more rows are not shown."


def _cells(row: pd.Series) -> list[str]:
    times = [wording.number(row[name]) for name in ("time_ms", "level_ms", "limit_ms")]
    change = wording.change(row["time_ms"] / row["level_ms"])
    return [row["verdict"], labels.model_label(row), row["phase"], row["launch"], *times, change]
