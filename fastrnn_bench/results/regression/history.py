"""A history: a folder of runs, and the record of the changes that were accepted."""

import secrets
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from fastrnn_bench.errors import InputError
from fastrnn_bench.results.folder import RESULTS, SAMPLES
from fastrnn_bench.results.load import SERIES, files_under, load_results, to_frame
from fastrnn_bench.results.read import LIMIT_MB, parse_table
from fastrnn_bench.results.schema import ROW_TYPES, SCHEMA_VERSION
from fastrnn_bench.results.write import frame_text
from fastrnn_bench.text import read_text, replace_text

ACCEPTED = "accepted"

# A record carries the accepted figures, so the baseline restarts from them even if their run never joins the history.
_RECORDED = ("schema_version", "run_id", "timestamp", *SERIES, "status", "median_ms", "peak_mem_mb")
_RECORD_TYPES = {name: ROW_TYPES[name] for name in _RECORDED} | {"reason": str}


@dataclass(frozen=True)
class History:
    results: pd.DataFrame
    accepted: pd.DataFrame


def read_history(path: Path) -> History:
    """A folder that does not exist yet is an empty history."""
    runs = list(files_under(path, RESULTS)) if path.is_dir() else [path] if path.exists() else []
    if not runs:
        strays = (file for file in path.rglob("*.csv") if file.name != SAMPLES and file.parent.name != ACCEPTED)
        if stray := next(strays, None):
            raise InputError(f"{path} has {stray.name} but no {RESULTS}: keep each run in a folder, under that name")
    return History(load_results(runs) if runs else to_frame([], ROW_TYPES), read_accepted([path]))


def read_accepted(histories: Iterable[Path] = ()) -> pd.DataFrame:
    tables = []
    for file in sorted(file for history in histories for file in (history / ACCEPTED).glob("*.csv")):
        tables.append(parse_table(read_text(file, LIMIT_MB), file, _RECORD_TYPES))
        if not all(tables[-1]["reason"]):
            raise InputError(f"{file} has a row with no reason")
    return to_frame(tables, _RECORD_TYPES)


def accept(history: Path, rows: pd.DataFrame, reason: str) -> Path:
    """Restarts the baselines at those rows of one run. A file for each acceptance keeps two from colliding in git."""
    moment = rows["timestamp"].iloc[0]
    records = rows.assign(schema_version=SCHEMA_VERSION, reason=reason)[list(_RECORD_TYPES)]
    path = history / ACCEPTED / f"{moment:%Y%m%d-%H%M%S}-{secrets.token_hex(3)}.csv"
    path.parent.mkdir(parents=True, exist_ok=True)
    replace_text(path, frame_text(records))
    return path
