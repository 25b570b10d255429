"""Formats the numbers and titles that the gate, the comparison, the exports and the HTML report share."""

from collections.abc import Iterable

import pandas as pd

from fastrnn_bench.report import labels
from fastrnn_bench.repository import short_hash
from fastrnn_bench.results.schema import UNDECIDED

MAX_NAMES = 8

_REPEATS_FAILED = "its repeats, in fresh processes, were over the limit too"
_REPEAT_PASSED = "a repeat was within the limit"


def names(items: Iterable[str]) -> str:
    unique = list(dict.fromkeys(items))
    return ", ".join(unique[:MAX_NAMES]) + (f" and {len(unique) - MAX_NAMES} more" if len(unique) > MAX_NAMES else "")


def models(rows: pd.DataFrame) -> str:
    return names(rows["model"])


def large_number(value: float) -> str:
    """In thousands or millions, as in 9.05M."""
    scale, suffix = (1e6, "M") if value >= 1e6 else (1e3, "k") if value >= 1e3 else (1, "")
    return labels.format_number(value / scale) + suffix


def change(ratio: float) -> str:
    return "" if pd.isna(ratio) else f"{ratio - 1:+z.1%}"


def case(row: pd.Series) -> str:
    return ", ".join(labels.case_parts(row))


def case_title(row: pd.Series) -> str:
    return f"{labels.group_title(row)}: {case(row)}"


def status(row: pd.Series) -> str:
    return ": ".join(filter(None, [row["status"], row["message"]]))


def footnotes(rows: pd.DataFrame) -> list[str]:
    unchecked = ", ".join(labels.unchecked(rows))
    return labels.caveats(rows) + ([f"Not checked against a reference: {unchecked}"] if unchecked else [])


def verdict_counts(verdicts: pd.Series) -> str:
    return ", ".join(f"{count} {verdict}" for verdict, count in verdicts.value_counts().items())


def time_detail(row: pd.Series) -> str:
    """What a row of the timeline has to say for its `time_verdict`, beyond its figures."""
    match row["time_verdict"]:
        case "broken" if pd.notna(row["time_ms"]):
            peak = row["peak_mem_mb"]
            return "ok, but its peak memory is " + ("missing" if pd.isna(peak) else f"{peak:g} MiB")
        case "broken" if row["status"] == "ok":
            return "ok, but its time is " + ("missing" if pd.isna(row["median_ms"]) else f"{row['median_ms']:g} ms")
        case "broken" | "unmeasured":
            return status(row)
        case "accepted":
            return str(row["reason"])
        case "slower" | "cleared" if row["time_decision"] != UNDECIDED:
            return _against_last_good(row, change(row["new_ms"] / row["old_ms"]))
        case "slower" if pd.notna(row["repeat_ms"]):
            return _REPEATS_FAILED
        case "cleared":
            return _REPEAT_PASSED
        case "slower" if row["time_ms"] / row["recent_ms"] <= row["limit_ms"] / row["level_ms"]:
            return "like recent nights, but slower than the best level that it has sustained"
    return str(row["message"])


def memory_detail(row: pd.Series) -> str:
    """The same for its `memory_verdict`."""
    match row["memory_verdict"]:
        case "accepted":
            return str(row["reason"])
        case "more memory" | "cleared" if row["memory_decision"] != UNDECIDED:
            return _against_last_good(row, f"{row['new_mb'] - row['old_mb']:+z,.1f} MiB")
        case "more memory" if pd.notna(row["repeat_mb"]):
            return _REPEATS_FAILED
        case "cleared":
            return _REPEAT_PASSED
    return ""


def _against_last_good(row: pd.Series, difference: str) -> str:
    return f"{difference} against the last good commit, {short_hash(row['good_commit'])}, measured in turn"
