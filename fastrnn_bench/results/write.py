"""Formats records, rows and frames as CSV text."""

import csv
import io
import re
from collections.abc import Iterable
from datetime import UTC, datetime
from operator import attrgetter
from typing import Any

import pandas as pd

from fastrnn_bench.results.schema import ROW_TYPES, Row
from fastrnn_bench.results.throughput import DERIVED_FROM, THROUGHPUT, throughput
from fastrnn_bench.text import printable

# A spreadsheet runs text that starts like this as a formula, unless an apostrophe comes first.
FORMULA = re.compile(r"['\s]*[=+\-@]")


def csv_text(records: Iterable[Iterable[Any]]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(_field, record) for record in records)
    return text.getvalue()


def rows_text(rows: Iterable[Row]) -> str:
    stored, derived_from = attrgetter(*ROW_TYPES), attrgetter(*DERIVED_FROM)
    return csv_text([(*ROW_TYPES, *THROUGHPUT), *((*stored(row), *throughput(*derived_from(row))) for row in rows)])


def frame_text(frame: pd.DataFrame) -> str:
    return csv_text([frame.columns, *records_of(frame)])


def records_of(frame: pd.DataFrame) -> list[list[Any]]:
    """The frame's rows as Python's own values, with None for whatever is missing."""
    return frame.astype(object).where(frame.notna(), None).to_numpy().tolist()


def format_timestamp(moment: datetime) -> str:
    return moment.astimezone(UTC).isoformat().replace("+00:00", "Z")


def _field(value: Any) -> str:
    if isinstance(value, datetime):
        return format_timestamp(value)
    if isinstance(value, float):
        return f"{value:.6g}"
    if isinstance(value, str):
        return "'" * bool(FORMULA.match(text := printable(value))) + text
    return "" if value is None else str(value)
