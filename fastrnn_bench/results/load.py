"""Loads result files as pandas frames."""

import math
import os
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path

import pandas as pd

from fastrnn_bench.errors import InputError
from fastrnn_bench.results.folder import RESULTS, RUN, SAMPLES, is_incomplete
from fastrnn_bench.results.read import read_results, read_table
from fastrnn_bench.results.schema import KEY, SAMPLE_TYPES

Source = str | os.PathLike[str]
Sources = Source | Iterable[Source]

SERIES = ["device_name", *KEY]  # rows of different runs that agree on these measure the same thing


def load_results(source: Sources) -> pd.DataFrame:
    """The rows of a results.csv, a run folder, a folder of runs, or a list of those.

    Text that is absent is "", and a number that was not measured is missing. Columns that this version does not know
    are kept. A file that cannot be read raises ValueError, naming it and the cause; an unfinished run gives a warning.
    """
    files = named_files(source, RESULTS)
    _warn_of_incomplete(files)
    return read_results(files, needs_rows=True)


def load_samples(path: Sources) -> pd.DataFrame:
    """Every timed iteration in a samples.csv, a run folder, a folder of runs, or a list of those."""
    files = named_files(path, SAMPLES)
    return read_table(files, SAMPLE_TYPES, interrupted=_warn_of_incomplete(files))


def load_run(source: Sources | pd.DataFrame, name: str = "") -> pd.DataFrame:
    """The rows of exactly one run. `name` is how an error refers to a frame."""
    results = source if isinstance(source, pd.DataFrame) else load_results(source)
    name = str(source) if isinstance(source, str | os.PathLike) else name
    if (runs := results["run_id"].nunique()) != 1:
        raise InputError(f"{name} holds {runs} runs. Name one of them." if runs else f"{name} has no rows")
    if (repeats := results[results.duplicated(list(KEY))]["model"]).size:
        raise InputError(f"{name} has two rows for the same measurement of {repeats.iloc[0]}")
    return results


def valid_times(results: pd.DataFrame) -> pd.Series:
    """`median_ms` where the row is ok and the time is positive and finite, and NaN elsewhere."""
    return results["median_ms"].where(
        (results["status"] == "ok") & results["median_ms"].between(0, math.inf, "neither")
    )


def valid_memory(results: pd.DataFrame) -> pd.Series:
    """`peak_mem_mb` where the row has a valid time and the peak is finite and not negative, and NaN elsewhere."""
    peak = results["peak_mem_mb"]
    return peak.where(valid_times(results).notna() & peak.between(0, math.inf, "left"))


def named_files(source: Sources, name: str) -> list[Path]:
    """The files among the sources, and the files called `name` in or under the folders among them."""
    files: dict[Path, Path] = {}
    for entry in [source] if isinstance(source, str | os.PathLike) else source:
        path = Path(entry).expanduser()
        found = list(files_under(path, name)) if path.is_dir() else [path]
        if not found:
            raise InputError(f"there is no {name} in or under {path}")
        files |= {file.resolve(): file for file in found}
    if not files:
        raise InputError("no results were named")
    return list(files.values())


def files_under(folder: Path, name: str, seen: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Searches recursively, but not inside a run folder, whose subfolders hold the parts of a Slurm run."""
    if (folder / name).exists():
        yield folder / name
    elif not (folder / RUN).exists() and (real := folder.resolve()) not in seen:  # links may form a loop
        for child in sorted(folder.iterdir()):
            if child.is_dir() and not child.name.startswith("."):
                yield from files_under(child, name, seen | {real})


def _warn_of_incomplete(files: list[Path]) -> list[Path]:
    """Returns the files of runs that have not finished."""
    incomplete = list(filter(is_incomplete, files))
    for file in incomplete:
        warnings.warn(f"the run in {file.parent} is incomplete", stacklevel=3)
    return incomplete
