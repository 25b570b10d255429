"""Reads result files into a typed frame, or says exactly what is wrong with one."""

import csv
import io
import itertools
import re
from collections.abc import Collection, Iterable, Sequence
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fastrnn_bench.errors import InputError
from fastrnn_bench.results.columns import NUMBER_DTYPES, parse_column, with_decimal_points
from fastrnn_bench.results.schema import OPTIONAL_COLUMNS, ROW_TYPES, SCHEMA_VERSION
from fastrnn_bench.results.throughput import DERIVED_FROM, THROUGHPUT, throughput
from fastrnn_bench.text import read_text

LIMIT_MB = 512
_TITLE_LINES = 20  # the header must be among this many first lines


class _File(NamedTuple):
    """A file that is whole and has the right columns. Its blank and title rows are gone."""

    path: Path
    header: list[str]
    delimiter: str
    records: dict[int, str]  # each one's text, by the number of its last line

    @property
    def layout(self) -> object:
        """Files with the same layout can be parsed as one. Without commas, each may have its own decimal mark."""
        return self.header if self.delimiter == "," else self.path


def read_results(paths: Iterable[Path], needs_rows: bool = False) -> pd.DataFrame:
    """The throughput is computed afresh, so older runs have it too, and it always agrees with the time."""
    rows = read_table(paths, ROW_TYPES, needs_rows=needs_rows)
    derived = np.array(list(map(throughput, *(rows[name].tolist() for name in DERIVED_FROM))), float)
    for place, name in enumerate(THROUGHPUT):
        rows.insert(len(ROW_TYPES) + place, name, derived.reshape(-1, len(THROUGHPUT))[:, place])
    return rows


def read_table(
    paths: Iterable[Path], types: dict[str, Any], needs_rows: bool = False, interrupted: Collection[Path] = ()
) -> pd.DataFrame:
    """The columns named in `types`, and then any others. An `interrupted` file may end with only a part of a line."""
    files = []
    for path in dict.fromkeys(paths):
        text = read_text(path, LIMIT_MB)
        files.append(_checked(text[: text.rfind("\n") + 1] if path in interrupted else text, path, types))
        if needs_rows and not files[-1].records:
            raise InputError(f"{path} has a header but no rows")
    # A call of pandas costs as much as a few hundred rows do, so a history's files share one.
    tables = [_cells(list(alike), types) for _, alike in itertools.groupby(files, attrgetter("layout"))]
    cells = pd.concat(tables) if tables else pd.DataFrame()
    cells = cells.reindex(columns=[*types, *(name for name in cells if name not in types)], fill_value="")
    return pd.DataFrame({name: parse_column(cells[name], types.get(str(name))) for name in cells}, copy=False)


def _cells(files: Sequence[_File], types: dict[str, Any]) -> pd.DataFrame:
    """The cells of files with one layout, as text, by file and line."""
    header, delimiter = files[0].header, files[0].delimiter
    wanted = {place: name for place, name in enumerate(header) if name and name not in THROUGHPUT}
    lines = [delimiter.join(map(str, range(len(header)))), *(text for file in files for text in file.records.values())]
    cells = pd.read_csv(
        io.StringIO("\n".join(lines)),
        sep=delimiter,
        usecols=list(wanted),
        index_col=False,
        dtype=object,
        na_filter=False,
        skipinitialspace=True,
        skip_blank_lines=False,
    ).set_axis(list(wanted.values()), axis=1)
    cells.index = pd.MultiIndex.from_tuples(
        [place for file in files for place in zip(itertools.repeat(str(file.path)), file.records)],
        names=["file", "line"],
    )
    # Between commas, a quoted "1,234" could be either a decimal or a thousand, and is refused.
    return cells if delimiter == "," else with_decimal_points(cells, types)


def _checked(text: str, path: Path, types: dict[str, Any]) -> _File:
    """The csv module checks the records, because pandas would fill one that is cut off with empty cells."""
    if not text.strip():
        raise InputError(f"{path} is empty")
    lines = io.StringIO(text, newline="").readlines()
    try:
        start, delimiter, header = _find_header(lines, path, [*types, *THROUGHPUT])
        reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True, strict=True)
        by_line = {}
        for record in reader:
            by_line[start + reader.line_num] = record
    except csv.Error as error:
        raise InputError(f"{path} is cut off or is not valid CSV: {error}") from None
    if twice := [name for name in header if name and header.count(name) > 1]:
        raise InputError(f"{path} has two columns named {twice[0]}")

    records = {}
    for before, line in itertools.pairwise([start, *by_line]):
        if any(map(str.strip, record := by_line[line])):
            if len(record) < len(header) or any(record[len(header) :]):
                raise InputError(
                    f"{path}, line {line}: {len(record)} cells under a header of {len(header)}. Is the file cut off?"
                )
            records[line] = "".join(lines[before:line]).rstrip("\r\n")

    if "schema_version" in header:
        place = header.index("schema_version")
        for version in {by_line[line][place] for line in records}:
            if version.strip().isdecimal() and int(version) > SCHEMA_VERSION:
                raise InputError(f"{path} has schema_version {version}; upgrade fastrnn-bench to read it")
    if missing := [name for name in types if name not in header and name not in OPTIONAL_COLUMNS]:
        raise InputError(f"{path} lacks the column{'s' * (len(missing) > 1)} {', '.join(missing)}")
    if records and types.get(header[-1]) in NUMBER_DTYPES and text[-1] not in '\r\n" \t' + delimiter:
        raise InputError(
            f"{path} may be cut off inside its last {header[-1]}. If it is whole, add a line break at its end."
        )
    return _File(path, header, delimiter, records)


def _find_header(lines: Sequence[str], path: Path, known: Collection[str]) -> tuple[int, str, list[str]]:
    for number, line in enumerate(lines[:_TITLE_LINES], start=1):
        for delimiter in ",;\t|":
            names = [name.strip() for name in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]
            plain = [re.sub(r"[\s-]+", "_", name.lower()) for name in names]
            if "run_id" in plain and len(plain) > 1:
                return number, delimiter, [p if p in known else name for p, name in zip(plain, names, strict=True)]
    raise InputError(f"{path} is not a results file: it has no header with a run_id column")
