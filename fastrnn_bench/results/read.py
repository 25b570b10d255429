"""Parses a result file into typed columns, or says exactly what is wrong with it."""

import csv
import io
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from fastrnn_bench.errors import InputError
from fastrnn_bench.results.csv_values import field_parser
from fastrnn_bench.results.schema import OPTIONAL_COLUMNS, ROW_TYPES, SAMPLE_TYPES, SCHEMA_VERSION, Row
from fastrnn_bench.results.throughput import DERIVED_FROM, THROUGHPUT, throughput
from fastrnn_bench.text import read_text

LIMIT_MB = 512
_TITLE_LINES = 20  # the header must be among this many first lines
_NUMBERS = (int, int | None, float, float | None)

Columns = dict[str, tuple[Any, ...]]  # tuples, because the garbage collector would scan long lists repeatedly


def read_results(path: Path) -> Columns:
    """The throughput is computed afresh, so older runs have it too, and it always agrees with the time."""
    columns = parse_table(read_text(path, LIMIT_MB), path, ROW_TYPES, OPTIONAL_COLUMNS, ignored=THROUGHPUT)
    records = map(throughput, *(columns[name] for name in DERIVED_FROM))
    return columns | dict(zip(THROUGHPUT, zip(*records, strict=True), strict=False))


def read_rows(path: Path) -> list[Row]:
    results = read_results(path)
    records = zip(*(results[name] for name in ROW_TYPES), strict=True)
    return [Row(**dict(zip(ROW_TYPES, record, strict=True))) for record in records]


def read_samples(path: Path, interrupted: bool) -> Columns:
    """An interrupted run may have written only a part of its last line."""
    text = read_text(path, LIMIT_MB)
    return parse_table(text[: text.rfind("\n") + 1] if interrupted else text, path, SAMPLE_TYPES)


def parse_table(
    text: str, path: Path, types: dict[str, Any], optional: Collection[str] = (), ignored: Collection[str] = ()
) -> Columns:
    """The columns named in `types`, parsed, and then any others as text."""
    header, records, delimiter = _split(text, path, [*types, *ignored])
    cells: dict[str, Sequence[str]] = dict.fromkeys(header, ())
    cells.update(zip(header, zip(*records.values(), strict=False), strict=False))
    for name in ("", *ignored):
        cells.pop(name, None)

    for version in set(cells.get("schema_version", ())):
        if version.strip().isdecimal() and int(version) > SCHEMA_VERSION:
            raise InputError(f"{path} has schema_version {version}; upgrade fastrnn-bench to read it")
    if missing := [name for name in types if name not in cells and name not in optional]:
        raise InputError(f"{path} lacks the column{'s' * (len(missing) > 1)} {', '.join(missing)}")

    if records and types.get(header[-1]) in _NUMBERS and text[-1] not in '\r\n" \t' + delimiter:
        raise InputError(
            f"{path} may be cut off inside its last {header[-1]}. If it is whole, add a line break at its end."
        )

    # Between commas, a quoted "1,234" could be either a decimal or a thousand, and is refused.
    decimal_comma = delimiter != "," and any(
        "," in cell for name, kind in types.items() if kind in (float, float | None) for cell in cells.get(name, ())
    )
    columns = {}
    for name, kind in (types | {name: str for name in cells if name not in types}).items():
        texts = cells.get(name, ("",) * len(records))
        parse = field_parser(name, kind, decimal_comma)
        values = dict.fromkeys(texts)  # most columns repeat a few values, so each is parsed once
        for cell in values:
            try:
                values[cell] = parse(cell.strip())
            except ValueError as expected:
                line = list(records)[texts.index(cell)]
                raise InputError(f"{path}, line {line}: {name} is {cell!r}, but should be {expected}") from None
        columns[name] = tuple(map(values.__getitem__, texts))
    return columns


def _split(text: str, path: Path, known: Collection[str]) -> tuple[list[str], dict[int, list[str]], str]:
    """The header, the records that are not blank by their line number, and the delimiter."""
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
    return header, records, delimiter


def _find_header(lines: Sequence[str], path: Path, known: Collection[str]) -> tuple[int, str, list[str]]:
    for number, line in enumerate(lines[:_TITLE_LINES], start=1):
        for delimiter in ",;\t|":
            names = [name.strip() for name in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]
            plain = [re.sub(r"[\s-]+", "_", name.lower()) for name in names]
            if "run_id" in plain and len(plain) > 1:
                return number, delimiter, [p if p in known else name for p, name in zip(plain, names, strict=True)]
    raise InputError(f"{path} is not a results file: it has no header with a run_id column")
