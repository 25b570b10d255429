"""A history: a folder of runs, what --confirm measured for them, and the record of the changes that were accepted."""

import secrets
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from fastrnn_bench.errors import InputError
from fastrnn_bench.results.folder import COMPARISONS, CONFIRMATIONS, RESULTS, RUN, SAMPLES, read_description
from fastrnn_bench.results.load import SERIES, files_under, load_results
from fastrnn_bench.results.read import read_results, read_table
from fastrnn_bench.results.regression.shift import Software
from fastrnn_bench.results.schema import ROW_TYPES, SCHEMA_VERSION
from fastrnn_bench.results.write import frame_text
from fastrnn_bench.text import replace_text

ACCEPTED = "accepted"

# A row of comparisons.csv: one series at its last good commit and at the run's own, measured in turn.
COMPARISON_TYPES: dict[str, Any] = {
    **{name: ROW_TYPES[name] for name in ("schema_version", "run_id", *SERIES)},
    "good_commit": str,
    "rounds": int,
    **dict.fromkeys(("old_ms", "new_ms", "old_mb", "new_mb"), float | None),
    **dict.fromkeys(("time_decision", "memory_decision"), str),
}

# A record carries the accepted figures, so the level restarts from them even if their run never joins the history.
_RECORDED = ("schema_version", "run_id", "timestamp", *SERIES, "status", "median_ms", "peak_mem_mb")
_RECORD_TYPES = {name: ROW_TYPES[name] for name in _RECORDED} | {"reason": str}

# The versions that only run.json has, under the names that a verdict shows.
_DESCRIBED_LIBRARIES = {
    "the driver": "driver_version",
    "CUDA": "cuda_version",
    "cuDNN": "cudnn_version",
    "Python": "python_version",
    "fastrnn-bench": "fastrnn_bench_version",
}


@dataclass(frozen=True)
class History:
    results: pd.DataFrame
    accepted: pd.DataFrame
    repeats: pd.DataFrame  # of confirmations.csv
    comparisons: pd.DataFrame
    descriptions: dict[str, dict[str, Any]]  # each run.json, by run_id

    def software(self, row: pd.Series) -> Software:
        """What the row's run measured with."""
        description = self.descriptions.get(row["run_id"], {})
        libraries = {"torch": row["torch_version"], "triton": row["triton_version"]}
        if machine := description.get("machine"):
            libraries |= {name: str(machine.get(key) or "") for name, key in _DESCRIBED_LIBRARIES.items()}
            if "packages" in machine:  # only a run with plugins has it
                libraries["the set of installed packages"] = str(machine["packages"])
        return Software("" if description.get("uncommitted_changes") else row["commit"], libraries)


def read_history(path: Path, run: Path) -> History:
    """The runs under `path`, and the run in the file `run`. A folder that does not exist yet is an empty history."""
    files = list(files_under(path, RESULTS)) if path.is_dir() else [path] if path.exists() else []
    if not files:
        known = (SAMPLES, CONFIRMATIONS, COMPARISONS)
        strays = (file for file in path.rglob("*.csv") if file.name not in known and file.parent.name != ACCEPTED)
        if stray := next(strays, None):
            raise InputError(f"{path} has {stray.name} but no {RESULTS}: keep each run in a folder, under that name")
    return read_runs([run, *files], [path])


def read_runs(files: Sequence[Path], histories: Iterable[Path]) -> History:
    """The runs in those result files, with the acceptances of those histories."""
    folders = [file.parent for file in files if file.name == RESULTS]

    def stored(name: str) -> list[Path]:
        return [folder / name for folder in folders if (folder / name).exists()]

    acceptances = sorted(file for history in histories for file in (history / ACCEPTED).glob("*.csv"))
    descriptions = (read_description(file.parent) for file in stored(RUN))
    return History(
        results=load_results(files),
        accepted=read_table(acceptances, _RECORD_TYPES),
        repeats=read_results(stored(CONFIRMATIONS)),
        comparisons=read_table(stored(COMPARISONS), COMPARISON_TYPES),
        descriptions={description["run_id"]: description for description in descriptions},
    )


def accept(history: Path, rows: pd.DataFrame, reason: str) -> Path:
    """Restarts the levels at those rows of one run. A file for each acceptance keeps two from colliding in git."""
    moment = rows["timestamp"].iloc[0]
    records = rows.assign(schema_version=SCHEMA_VERSION, reason=reason)[list(_RECORD_TYPES)]
    path = history / ACCEPTED / f"{moment:%Y%m%d-%H%M%S}-{secrets.token_hex(3)}.csv"
    path.parent.mkdir(parents=True, exist_ok=True)
    replace_text(path, frame_text(records))
    return path


def save_evidence(folder: Path, repeats: pd.DataFrame, comparisons: pd.DataFrame) -> None:
    """Keeps what --confirm measured beside the run, in place of what an earlier --confirm did."""
    for name, frame in (CONFIRMATIONS, repeats), (COMPARISONS, comparisons):
        if len(frame):
            replace_text(folder / name, frame_text(frame))
        else:
            (folder / name).unlink(missing_ok=True)
