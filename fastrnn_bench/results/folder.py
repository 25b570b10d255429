"""Writes a run folder, and keeps it valid after every finished row.

A round's samples are appended to samples.csv first, and then results.csv is replaced whole. So results.csv decides
what has been measured: resuming drops any samples that it does not account for.
"""

import fcntl
import json
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from fastrnn_bench.errors import InputError
from fastrnn_bench.results.baselines import with_chosen_baselines, with_fastest_loops
from fastrnn_bench.results.read import read_table
from fastrnn_bench.results.schema import KEY, ROW_TYPES, SAMPLE_TYPES, SCHEMA_VERSION, Key, Row, key_of
from fastrnn_bench.results.stats import Outcome, with_outcome, with_speedups
from fastrnn_bench.results.write import csv_text, records_of, rows_text
from fastrnn_bench.text import read_text, replace_text, writing

RESULTS, SAMPLES, RUN = "results.csv", "samples.csv", "run.json"
CONFIRMATIONS = "confirmations.csv"  # the gate's repeats of suspect rows, with the columns of results.csv
COMPARISONS = "comparisons.csv"  # the gate's comparisons of suspect rows with their last good commit
MACHINE_COLUMNS = ("device_name", "torch_version", "triton_version")  # in each row, and in run.json's machine
IDENTITY = ("run_id", "timestamp", "commit")  # in each row, and in run.json
_DESCRIBED = dict.fromkeys(IDENTITY, str) | {"options": dict, "machine": dict, "complete": bool}


def read_description(folder: Path) -> dict[str, Any]:
    path = folder / RUN
    try:
        description = json.loads(read_text(path, limit_mb=16))
    except json.JSONDecodeError as error:
        raise InputError(f"{path} is not valid JSON: {error}") from None
    except RecursionError:
        raise InputError(f"{path} is nested too deeply") from None
    for name, kind in _DESCRIBED.items():
        if not isinstance(description, dict) or not isinstance(description.get(name), kind):
            raise InputError(f"{path} does not describe a run: it has no valid {name}")
    return description


def is_incomplete(source: Path) -> bool:
    """Whether that run folder, or that file of one, is known to hold a run that has not finished."""
    folder = source.parent if source.name in (RESULTS, SAMPLES) else source
    return (folder / RUN).exists() and not read_description(folder)["complete"]


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Makes the folder if need be, and keeps other runs out of it. The lock cannot outlive the process.

    A new folder that is left empty, because the run was refused, is removed again.
    """
    is_new = not folder.exists()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(folder, os.O_RDONLY)
    except OSError as error:
        raise InputError(f"cannot use {folder} as the run folder: {error.strerror}") from None
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"another run is writing to {folder}") from None
        try:
            yield
        finally:
            if is_new and not any(folder.iterdir()):
                folder.rmdir()
    finally:
        os.close(descriptor)


class RunFolder:
    """Writes one run. `planned` holds a blank row for everything that the run will measure, in the file's order."""

    def __init__(self, path: Path, description: dict[str, Any], planned: Iterable[Row]) -> None:
        self.path = path
        self.description = description
        self._baselines = {case["name"]: case.get("baseline", ()) for case in description["options"].get("case", [])}
        self.planned = {key_of(row): row for row in with_chosen_baselines(list(planned), self._baselines)}
        self._rows: dict[Key, Row] = {}
        self._times: dict[Key, list[list[float]]] = defaultdict(list)  # by round

    def create(self) -> None:
        if any((self.path / name).exists() for name in (RESULTS, SAMPLES, RUN)):
            raise InputError(
                f"{self.path} already holds a run. Choose another --out, or finish that one with --resume."
            )
        self.describe(complete=False)
        self.save()

    def reopen(self) -> None:
        self.take_rows(self.path)
        self.save()

    def take_rows(self, folder: Path) -> None:
        """Loads the finished rows of this run's folder, or of a folder with a part of the run. `save` writes them."""
        if not (folder / RESULTS).exists():  # stopped before its first row
            return
        rows = read_table([folder / RESULTS], ROW_TYPES)[list(ROW_TYPES)]
        samples = read_table([folder / SAMPLES], SAMPLE_TYPES, interrupted=[folder / SAMPLES])
        found = defaultdict(list)
        for *values, number, time in records_of(samples[[*KEY, "round", "time_ms"]]):
            found[tuple(values), number].append(time)
        for record in records_of(rows):
            row = Row(**dict(zip(ROW_TYPES, record, strict=True)))
            if (key := key_of(row)) not in self.planned:
                raise InputError(f"{folder / RESULTS} has a row for {row.model} that its run does not plan")
            self._rows[key] = replace(
                row, **{name: getattr(self.planned[key], name) for name in (*IDENTITY, "baseline")}
            )
            self._times[key] = [found[key, number + 1] for number in range(row.rounds or 0)]
            if sum(map(len, self._times[key])) != (row.samples or 0):
                raise InputError(f"{folder / SAMPLES} lacks samples that {RESULTS} counts for {row.model}")

    def forget(self, unwanted: Callable[[Row], bool]) -> None:
        """Drops the selected rows that have no times, so that they are measured again."""
        self._rows = {key: row for key, row in self._rows.items() if row.rounds or not unwanted(row)}

    def save(self) -> None:
        samples = (
            record
            for key in self._rows
            for number, times in enumerate(self._times[key], start=1)
            for record in self._sample_records(key, number, times)
        )
        replace_text(self.path / SAMPLES, csv_text([SAMPLE_TYPES, *samples]))
        if self._rows:
            self._save_results()

    def wants(self, key: Key, round_number: int) -> bool:
        """Whether the row still lacks that round, counting from 1. A row that is not ok is not tried again."""
        row = self._rows.get(key)
        return row is None or (row.status == "ok" and (row.rounds or 0) < round_number)

    def record(self, key: Key, outcome: Outcome) -> None:
        rounds = self._times[key]
        self._rows[key] = with_outcome(self._rows.get(key, self.planned[key]), outcome, rounds)
        if outcome.status == "ok":
            rounds.append(list(outcome.times_ms))
            with writing(self.path / SAMPLES), (self.path / SAMPLES).open("a", encoding="utf-8", newline="") as file:
                file.write(csv_text(self._sample_records(key, len(rounds), outcome.times_ms)))
        self._save_results()
        if outcome.status != "ok" and rounds:  # the row has lost its times, so its earlier samples go too
            rounds.clear()
            self.save()

    def finish(self) -> None:
        self.describe(complete=True)

    def describe(self, complete: bool) -> None:
        description = {"schema_version": SCHEMA_VERSION, **self.description, "complete": complete}
        replace_text(self.path / RUN, json.dumps(description, indent=2) + "\n")

    def _save_results(self) -> None:
        rows = with_fastest_loops([self._rows[key] for key in self.planned if key in self._rows], self._baselines)
        replace_text(self.path / RESULTS, rows_text(with_speedups(list(rows))))

    def _sample_records(self, key: Key, round_number: int, times: Iterable[float]) -> list[Iterable[Any]]:
        return [(self.description["run_id"], *key, round_number, time) for time in times]
