"""Gives rows another baseline than their model's own: one that the user chose, or the fastest of torch's loops."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

import pandas as pd

from fastrnn_bench.errors import InputError, unknown
from fastrnn_bench.results.schema import ROW_TYPES, Key, Row, case_of
from fastrnn_bench.results.stats import with_speedups
from fastrnn_bench.results.write import records_of

Chosen = Mapping[str, Collection[str]]  # the models that --baseline names, by case name

_LOOPS = ("py", "jit", "compile", "scan")


def is_loop(model: str, group: str) -> bool:
    """Whether the model is one of the loops that torch offers for a registered step."""
    return model.removeprefix(f"{group}_") in _LOOPS and model.startswith(f"{group}_")


def with_chosen_baselines(rows: Sequence[Row], chosen: Chosen) -> list[Row]:
    """A chosen model becomes the baseline of the rows that share its own. The others compute something else."""
    models = dict.fromkeys(row.model for row in rows)
    for name in (name for names in chosen.values() for name in names if name not in models):
        raise InputError(f"a baseline must be one of the run's models: {unknown('model', name, models)}")
    baselines: dict[Key, str] = {}
    for row in (row for row in rows if row.model in chosen.get(row.case_name, ())):
        if not row.baseline:
            raise InputError(f"{row.model} cannot be a baseline, because it does less work than its rivals")
        if (other := baselines.setdefault(_rivals(row), row.model)) != row.model:
            raise InputError(f"{other} and {row.model} are rivals, so only one of them can be the baseline")
    return [replace(row, baseline=baselines.get(_rivals(row), row.baseline)) for row in rows]


def with_fastest_loops(rows: Sequence[Row], chosen: Chosen) -> Iterator[Row]:
    """A registered step is planned against its compiled loop. Whichever loop is fastest takes that one's place."""

    def is_open(row: Row) -> bool:
        return row.baseline == f"{row.group}_compile" and row.baseline not in chosen.get(row.case_name, ())

    loops = [row for row in rows if is_open(row) and is_loop(row.model, row.group)]
    wrong = {(row.model, case_of(row)) for row in loops if row.status == "wrong"}
    timed = [row for row in loops if row.median_ms and (row.model, case_of(row)) not in wrong]
    fastest = {_rivals(row): row.model for row in sorted(timed, key=lambda row: row.median_ms or 0, reverse=True)}
    for row in rows:
        yield replace(row, baseline=fastest.get(_rivals(row), row.baseline)) if is_open(row) else row


def rebased(run: pd.DataFrame, models: Collection[str]) -> pd.DataFrame:
    """A loaded run, as if it had been measured with those baselines."""
    rows = [Row(**dict(zip(ROW_TYPES, record, strict=True))) for record in records_of(run[list(ROW_TYPES)])]
    rows = list(with_speedups(with_chosen_baselines(rows, dict.fromkeys(run["case_name"], models))))
    return run.assign(baseline=[row.baseline for row in rows], speedup=[row.speedup or math.nan for row in rows])


def _rivals(row: Row) -> Key:
    """What the rows that are ranked together have in common."""
    return row.baseline, case_of(row), row.launch, row.phase
