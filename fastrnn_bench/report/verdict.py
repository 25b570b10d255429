"""The gate's verdict, in words and tables."""

from collections.abc import Iterator

import pandas as pd

from fastrnn_bench.report import labels, wording
from fastrnn_bench.report.page import Block, Heading, TextTable
from fastrnn_bench.report.quantities import MEMORY, TIME, Quantity
from fastrnn_bench.report.suspects import suspects
from fastrnn_bench.results.regression.gate import Judgement
from fastrnn_bench.results.regression.timeline import with_separate_verdicts
from fastrnn_bench.results.regression.verdicts import FAILING
from fastrnn_bench.results.schema import CASE

MAX_ROWS = 200  # GitHub drops a job summary beyond 1 MiB
NOTABLE_SHIFT = 0.02

# The verdicts that get a row in a table, in this order.
_SHOWN = {
    TIME: ("slower", "broken", "vanished", "accepted", "cleared", "faster", "new"),
    MEMORY: ("more memory", "accepted", "cleared", "less memory"),
}


def verdict_page(judgement: Judgement) -> Iterator[Block]:
    rows, nights = with_separate_verdicts(judgement.rows), judgement.earlier["run_id"].nunique()
    policy, sized = judgement.policy, rows[rows["memory_verdict"] != "unmeasured"]
    yield Heading(_headline(judgement))
    yield (
        f"Run {rows['run_id'].iloc[0]} against {nights} earlier run{'s' * (nights != 1)}, "
        f"at a threshold of {100 * policy.threshold:g}%{' and its rules' * bool(policy.rules)}: "
        f"{wording.verdict_counts(rows['time_verdict'])}."
    )
    if len(sized):
        threshold = policy.threshold if policy.memory_threshold is None else policy.memory_threshold
        yield f"Peak memory, at a threshold of {100 * threshold:g}%: {wording.verdict_counts(sized['memory_verdict'])}."
    yield from _shift(rows.iloc[0])
    yield from suspects(judgement)

    notable = pd.concat(
        rows[rows[quantity.verdict] == verdict].assign(unit=quantity.unit, fails=verdict in FAILING)
        for quantity, verdicts in _SHOWN.items()
        for verdict in verdicts
        if nights or verdict in FAILING
    ).sort_values(["warn_only", "fails"], ascending=[True, False], kind="stable")
    for group in labels.split(notable[:MAX_ROWS], ["device_name", "group", *CASE, "unit"]):
        yield from _table(group, MEMORY if group["unit"].iloc[0] == MEMORY.unit else TIME)
    if len(notable) > MAX_ROWS:
        yield f"{len(notable) - MAX_ROWS} more rows are not shown."


def _table(rows: pd.DataFrame, quantity: Quantity) -> Iterator[Block]:
    yield TextTable(
        "Peak memory of " * (quantity is MEMORY) + wording.case_title(rows.iloc[0]),
        ["verdict", "model", "phase", "launch", quantity.unit, "level", "limit", "change"],
        [_cells(row, quantity) for _, row in rows.iterrows()],
        numbers=range(4, 8),
    )
    notes = ((row["model"], quantity.detail(row)) for _, row in rows.iterrows())
    yield from dict.fromkeys(f"{model}: {note}" for model, note in notes if note)
    yield from labels.caveats(rows)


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


def _cells(row: pd.Series, quantity: Quantity) -> list[str]:
    verdict = row[quantity.verdict] + " (warning)" * bool(row["warn_only"] and row["fails"])
    value, level, limit = row[quantity.value], row[quantity.level], row[quantity.limit]
    figures = [labels.format_number(figure) * pd.notna(value) for figure in (value, level, limit)]
    return [verdict, labels.model_label(row), row["phase"], row["launch"], *figures, wording.change(value / level)]
