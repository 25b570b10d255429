"""Formats records, rows and frames as CSV text."""

from __future__ import annotations

import csv
import io
from collections.abc import Iterable
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from fastrnn_bench.results.csv_values import format_field
from fastrnn_bench.results.schema import ROW_TYPES, Row
from fastrnn_bench.results.throughput import DERIVED_FROM, THROUGHPUT, throughput

if TYPE_CHECKING:
    import pandas as pd


def csv_text(records: Iterable[Iterable[Any]]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(format_field, record) for record in records)
    return text.getvalue()


def rows_text(rows: Iterable[Row]) -> str:
    stored, derived_from = attrgetter(*ROW_TYPES), attrgetter(*DERIVED_FROM)
    return csv_text([(*ROW_TYPES, *THROUGHPUT), *((*stored(row), *throughput(*derived_from(row))) for row in rows)])


def frame_text(frame: pd.DataFrame) -> str:
    return csv_text([frame.columns, *frame.astype(object).where(frame.notna(), None).to_numpy()])
