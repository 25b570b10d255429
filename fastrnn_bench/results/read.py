"""Reads result files into a typed frame, or says exactly what is wrong with one."""

import csv
import io
import re
import sys
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from fastrnn_bench.errors import InputError
from fastrnn_bench.results.columns import NUMBER_DTYPES, parse_column, with_decimal_points
from fastrnn_bench.results.schema import OPTIONAL_COLUMNS, ROW_TYPES, SCHEMA_VERSION
from fastrnn_bench.results.throughput import DERIVED_FROM, THROUGHPUT, throughput
from fastrnn_bench.results.write import records_of
from fastrnn_bench.text import read_text

LIMIT_MB = 512
_TITLE_LINES = 20  # the header must be among this many first lines


def read_results(paths: Iterable[Path], needs_rows: bool = False) -> pd.DataFrame:
    """The throughput is computed afresh, so older runs have it too, and it always agrees with the time."""
    rows = read_table(paths, ROW_TYPES, needs_rows=needs_rows)
    derived = [throughput(*record) for record in records_of(rows[list(DERIVED_FROM)])]
    return rows[list(ROW_TYPES)].join([pd.DataFrame(derived, None, THROUGHPUT, float), rows.drop(columns=[*ROW_TYPES])])


def read_table(
    paths: Iterable[Path], types: dict[str, Any], needs_rows: bool = False, interrupted: Collection[Path] = ()
) -> pd.DataFrame:
    """The columns named in `types`, and then any others. An `interrupted` file may end with only a part of a line."""
    tables = {}
    for path in paths:
        text = read_text(path, LIMIT_MB)
        tables[path] = _cells(text[: text.rfind("\n") + 1] if path in interrupted else text, path, types)
        if needs_rows and tables[path].empty:
            raise InputError(f"{path} has a header but no rows")
    cells = pd.concat(tables) if tables else pd.DataFrame()
    others = [name for name in cells if name not in types and name not in THROUGHPUT]
    cells = cells.reindex(columns=[*types, *others], fill_value="")
    return pd.DataFrame({name: parse_column(cells[name], types.get(str(name))) for name in cells}, copy=False)


def _cells(text: str, path: Path, types: dict[str, Any]) -> pd.DataFrame:
    """One file's cells as text, by line."""
    header, records, delimiter = _split(text, path, [*types, *THROUGHPUT])
    cells = pd.DataFrame(list(records.values()), list(records), header, object)
    if "" in header:
        del cells[""]

    for version in set(cells.get("schema_version", ())):
        if version.strip().isdecimal() and int(version) > SCHEMA_VERSION:
            raise InputError(f"{path} has schema_version {version}; upgrade fastrnn-bench to read it")
    if missing := [name for name in types if name not in cells and name not in OPTIONAL_COLUMNS]:
        raise InputError(f"{path} lacks the column{'s' * (len(missing) > 1)} {', '.join(missing)}")
    if records and types.get(header[-1]) in NUMBER_DTYPES and text[-1] not in '\r\n" \t' + delimiter:
        raise InputError(
            f"{path} may be cut off inside its last {header[-1]}. If it is whole, add a line break at its end."
        )
    # Between commas, a quoted "1,234" could be either a decimal or a thousand, and is refused.
    return cells if delimiter == "," else with_decimal_points(cells, path, types)


def _split(text: str, path: Path, known: Collection[str]) -> tuple[list[str], dict[int, list[str]], str]:
    """The header, the records that are not blank by their line number, and the delimiter.

    This is not `pandas.read_csv`, which fills a record that is cut off with empty cells.
    """
    if not text.strip():
        raise InputError(f"{path} is empty")
    lines = io.StringIO(text, newline="").readlines()
    try:
        start, delimiter, header = _find_header(lines, path, known)
        reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True, strict=True)
        records = {}
        for record in reader:
            if "".join(record).strip():
                records[start + reader.line_num] = record
    except csv.Error as error:
        raise InputError(f"{path} is cut off or is not valid CSV: {error}") from None

    if twice := [name for name in header if name and header.count(name) > 1]:
        raise InputError(f"{path} has two columns named {twice[0]}")
    for line, record in records.items():
        if len(record) < len(header) or any(record[len(header) :]):
            raise InputError(
                f"{path}, line {line}: {len(record)} cells under a header of {len(header)}. Is the file cut off?"
            )
        record[:] = map(sys.intern, record[: len(header)])  # a long history repeats most of its cells
    return header, records, delimiter


def _find_header(lines: Sequence[str], path: Path, known: Collection[str]) -> tuple[int, str, list[str]]:
    for number, line in enumerate(lines[:_TITLE_LINES], start=1):
        for delimiter in ",;\t|":
            names = [name.strip() for name in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]
            plain = [re.sub(r"[\s-]+", "_", name.lower()) for name in names]
            if "run_id" in plain and len(plain) > 1:
                return number, delimiter, [p if p in known else name for p, name in zip(plain, names, strict=True)]
    raise InputError(f"{path} is not a results file: it has no header with a run_id column")
