"""Measures some rows of a finished run again, as that run did, for the gate."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from fastrnn_bench.errors import InputError
from fastrnn_bench.measure.manager.runner import execute
from fastrnn_bench.measure.manager.session import new_run
from fastrnn_bench.measure.planning.config import parse_config
from fastrnn_bench.measure.planning.options import Options
from fastrnn_bench.measure.progress import Observer
from fastrnn_bench.results.folder import MACHINE_COLUMNS, read_description
from fastrnn_bench.results.load import load_results
from fastrnn_bench.results.schema import KEY


def measure_again(run: Path, rows: pd.DataFrame, plugins: Sequence[str], progress: type[Observer]) -> pd.DataFrame:
    """The new rows, under the `run_id` of that run. `plugins` stand in for the recorded ones, which may have moved."""
    with tempfile.TemporaryDirectory() as scratch:
        flags = Options.of(out=scratch, plugin=tuple(plugins)) if plugins else Options.of(out=scratch)
        with new_run(flags, parse_config(read_description(run)["options"]), command="") as (plan, folder):
            here = folder.description["machine"] | {"commit": folder.description["commit"]}
            commits_known = bool(here["commit"]) and bool((rows["commit"] != "").all())
            for name in (*MACHINE_COLUMNS, *["commit"] * commits_known):
                if others := set(rows[name]) - {here[name]}:
                    raise InputError(f"cannot confirm {run} here: its {name} is {others.pop()}, not {here[name]}")
            execute(plan.only(set(rows[list(KEY)].itertuples(index=False, name=None))), folder, progress)
        return load_results(scratch).assign(run_id=rows["run_id"].iloc[0])
