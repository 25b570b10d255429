"""Converts values to CSV fields and back. It also reads fields that a spreadsheet has reformatted."""

import re
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from functools import partial
from types import NoneType
from typing import Any, get_args

from fastrnn_bench.results.schema import DECISIONS, LAUNCHES, PHASES, PRECISIONS, STATUSES
from fastrnn_bench.text import printable

# A spreadsheet runs text that starts like this as a formula, unless an apostrophe comes first.
_FORMULA = re.compile(r"['\s]*[=+\-@]")
_BOOLEANS = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}
_WORDS = {"status": STATUSES, "precision": PRECISIONS, "launch": LAUNCHES, "phase": PHASES}
_WORDS |= {"time_decision": DECISIONS, "memory_decision": DECISIONS}


def format_field(value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, datetime):
        return format_timestamp(value)
    if isinstance(value, float):
        return f"{value:.6g}"
    if isinstance(value, str):
        return "'" * bool(_FORMULA.match(text := printable(value))) + text
    return str(value)


def field_parser(column: str, kind: Any, decimal_comma: bool) -> Callable[[str], Any]:
    """A parser for the stripped fields of that column. Its ValueError says what a field should have held."""
    if column in _WORDS:
        return partial(_word, _WORDS[column])
    if column == "timestamp":
        return _timestamp
    if kind is str:
        return _text
    if kind is bool:
        return _boolean
    whole, optional = int in (kind, *get_args(kind)), NoneType in get_args(kind)
    return lambda text: None if optional and not text else _number(text, whole, decimal_comma)


def _word(choices: Sequence[str], text: str) -> str:
    if text.lower() not in choices:
        raise ValueError(f"one of {', '.join(choices)}")
    return text.lower()


def _text(text: str) -> str:
    text = text.replace("\N{NO-BREAK SPACE}", " ")  # text pasted from a web page must still match its series
    return printable(text.removeprefix("'") if _FORMULA.match(text) else text)


def _boolean(text: str) -> bool:
    if text.lower() not in _BOOLEANS:
        raise ValueError("true or false")
    return _BOOLEANS[text.lower()]


def _number(text: str, whole: bool, decimal_comma: bool) -> float:
    if whole and re.fullmatch(r"\d{1,3}[.,]\d{3}", text):
        raise ValueError("a whole number with no separator in it")
    if decimal_comma and "." in text and "e" not in text.lower():  # in 1.5e-3, the point cannot separate thousands
        raise ValueError("a number with a decimal comma, as elsewhere in the file")
    try:
        number = float(text.replace(",", ".") if decimal_comma else text)
    except ValueError:
        raise ValueError("a plain number") from None
    if whole and not (number.is_integer() and 0 <= number < 2**53):
        raise ValueError("a whole number")
    return int(number) if whole else number


def _timestamp(text: str) -> str:
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        raise ValueError("a time in ISO 8601, such as 2026-01-31T23:59:00Z") from None
    return format_timestamp(moment if moment.tzinfo else moment.replace(tzinfo=UTC))


def format_timestamp(moment: datetime) -> str:
    return moment.astimezone(UTC).isoformat().replace("+00:00", "Z")
