"""The gate's verdict, in words and tables."""

from collections.abc import Iterator

import pandas as pd

from fastrnn_bench.report import labels, wording
from fastrnn_bench.report.page import Block, Heading, TextTable
from fastrnn_bench.report.suspects import suspects
from fastrnn_bench.results.regression.gate import Judgement
from fastrnn_bench.results.regression.verdicts import FAILING
from fastrnn_bench.results.schema import CASE

MAX_ROWS = 200  # GitHub drops a job summary beyond 1 MiB
NOTABLE_SHIFT = 0.02

_SHOWN = (*FAILING, "accepted", "cleared", "faster", "new")  # in this order


def verdict_page(judgement: Judgement) -> Iterator[Block]:
    rows, nights = judgement.rows, judgement.earlier["run_id"].nunique()
    yield Heading(_headline(judgement))
    yield (
        f"Run {rows['run_id'].iloc[0]} against {nights} earlier run{'s' * (nights != 1)}, "
        f"at a threshold of {100 * judgement.policy.threshold:g}%{' and its rules' * bool(judgement.policy.rules)}: "
        f"{wording.verdict_counts(rows['verdict'])}."
    )
    yield from _shift(rows.iloc[0])
    yield from suspects(judgement)

    notable = pd.concat(rows[rows["verdict"] == verdict] for verdict in _SHOWN) if nights else judgement.worse
    notable = notable.sort_values("warn_only", kind="stable")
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


def _headline(judgement: Judgement) -> str:
    rows, failures, worse = judgement.rows, judgement.failures, judgement.worse
    if len(failures):
        return f"FAIL: {len(failures)} of {len(rows)} series got worse ({wording.models(failures)})"
    if not judgement.passed:
        return "FAIL: nothing was measured"
    if len(worse):
        return f"PASS, with a warning: {len(worse)} of {len(rows)} series got worse ({wording.models(worse)})"
    if (rows["verdict"] == "accepted").any():
        return "PASS: the changes are accepted, and their levels restart here"
    return (
        "PASS: nothing got worse" if len(judgement.earlier) else "PASS: there is no history yet, so this run starts it"
    )


def _shift(row: pd.Series) -> Iterator[str]:
    if row["shift"] >= NOTABLE_SHIFT:
        cause = (
            "That is put down to the machine, and the limits allow for it."
            if row["allowance"]
            else "The machine alone may not explain that, so the limits do not allow for it."
        )
        yield f"Nearly all series are about {row['shift']:.1%} slower than their levels. {cause}"


def _cells(row: pd.Series) -> list[str]:
    verdict = row["verdict"] + " (warning)" * bool(row["warn_only"] and row["verdict"] in FAILING)
    times = [labels.format_number(row[name]) * pd.notna(row["time_ms"]) for name in ("time_ms", "level_ms", "limit_ms")]
    change = wording.change(row["time_ms"] / row["level_ms"])
    return [verdict, labels.model_label(row), row["phase"], row["launch"], *times, change]
