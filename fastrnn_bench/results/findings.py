"""verify.csv: a row for each tensor of each check, or a single one for a model that was not checked."""

from collections.abc import Iterator, Mapping
from typing import Any

from fastrnn_bench.results.schema import CASE, SCHEMA_VERSION
from fastrnn_bench.results.stats import Outcome

VERIFY = "verify.csv"
COLUMNS = (
    *("schema_version", "group", "model", "backend", *CASE, "case_name"),
    *("check", "tensor", "status", "rel_error", "tolerance", "message"),
)


def records(row_key: Mapping[str, Any], outcome: Outcome) -> Iterator[list[Any]]:
    shared = {**row_key, "schema_version": SCHEMA_VERSION, "backend": outcome.backend}
    rows: list[dict[str, Any]] = [
        {
            "check": finding.check,
            "tensor": finding.tensor,
            "status": "ok" if finding.passed else "wrong",
            "rel_error": finding.error,
            "tolerance": finding.tolerance,
            "message": finding.defect or ("unchecked: finite" if finding.error is None else ""),
        }
        for finding in outcome.findings
    ]
    for row in rows or [{"status": outcome.status, "message": outcome.message}]:
        yield [(shared | row).get(column) for column in COLUMNS]
