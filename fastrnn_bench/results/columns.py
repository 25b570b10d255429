"""Gives a column of cells its type, also where a spreadsheet has reformatted them.

Cells are text, and are indexed by their file and line.
"""

from typing import Any

import numpy as np
import pandas as pd

from fastrnn_bench.errors import InputError
from fastrnn_bench.results.schema import DECISIONS, LAUNCHES, PHASES, PRECISIONS, STATUSES
from fastrnn_bench.results.write import FORMULA
from fastrnn_bench.text import printable

NUMBER_DTYPES: dict[Any, Any] = {int: "int64", int | None: "Int64", float: "float64", float | None: "float64"}

_BOOLEANS = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}
_WORDS = {"status": STATUSES, "precision": PRECISIONS, "launch": LAUNCHES, "phase": PHASES}
_WORDS |= {"time_decision": DECISIONS, "memory_decision": DECISIONS}


def parse_column(cells: pd.Series, kind: Any) -> pd.Series:
    """`kind` is None for a column that this version does not know."""
    codes, values = pd.factorize(cells.to_numpy(object), use_na_sentinel=False)  # most columns repeat a few values
    _, firsts = np.unique(codes, return_index=True)
    texts = [value.strip() if isinstance(value, str) else "" for value in values]  # NaN, if its file lacks the column
    distinct = pd.Series(texts, cells.index[firsts], object, cells.name)
    return _parse(distinct, kind).take(codes).reset_index(drop=True)


def with_decimal_points(cells: pd.DataFrame, types: dict[str, Any]) -> pd.DataFrame:
    """The cells of one file, with a point for each decimal comma."""
    numbers = cells[[name for name in cells if types.get(str(name)) in NUMBER_DTYPES]]
    if any(numbers[name].str.contains(",").any() for name in numbers):
        for name, column in numbers.items():
            has_point = column.str.fullmatch(r"[^eE]*\.[^eE]*")  # in 1.5e-3, the point cannot separate thousands
            _require(~has_point, column, "a number with a decimal comma, as elsewhere in the file")
            cells[name] = cells[name].str.replace(",", ".")
    return cells


def _parse(cells: pd.Series, kind: Any) -> pd.Series:
    if choices := _WORDS.get(str(cells.name)):
        _require(cells.str.lower().isin(choices), cells, f"one of {', '.join(choices)}")
        return cells.str.lower().astype(str)
    if cells.name == "timestamp":
        moments = pd.to_datetime(cells, utc=True, format="ISO8601", errors="coerce")
        _require(moments.notna(), cells, "a time in ISO 8601, such as 2026-01-31T23:59:00Z")
        return moments
    if cells.name == "reason" and kind is str:
        _require(cells != "", cells, "the reason for the acceptance")
    if kind is bool:
        _require(cells.str.lower().isin(_BOOLEANS), cells, "true or false")
        return cells.str.lower().map(_BOOLEANS).astype(bool)
    if kind in NUMBER_DTYPES:
        return _numbers(cells, kind)
    texts = cells.map(_text).astype(str)
    if kind is None and ((numbers := pd.to_numeric(texts, errors="coerce")).notna() == (texts != "")).all():
        return numbers
    return texts


def _text(cell: str) -> str:
    cell = cell.replace("\N{NO-BREAK SPACE}", " ")  # text pasted from a web page must still match its series
    return printable(cell.removeprefix("'") if FORMULA.match(cell) else cell)


def _numbers(cells: pd.Series, kind: Any) -> pd.Series:
    numbers, absent = pd.to_numeric(cells, errors="coerce"), cells.isin([""]) & isinstance(None, kind)
    if isinstance(1, kind):
        _require(~cells.str.fullmatch(r"\d{1,3}[.,]\d{3}"), cells, "a whole number with no separator in it")
        _require(absent | ((numbers % 1 == 0) & numbers.between(0, 2**53, "left")), cells, "a whole number")
    else:
        unread = cells[numbers.isna() & ~absent]
        _require(unread.str.fullmatch("[+-]?nan", case=False), unread, "a plain number")
    return numbers.astype(NUMBER_DTYPES[kind])


def _require(valid: pd.Series, cells: pd.Series, expected: str) -> None:
    if not valid.all():
        first = int(valid.argmin())
        path, line = cells.index[first]
        raise InputError(f"{path}, line {line}: {cells.name} is {cells.iloc[first]!r}, but should be {expected}")
