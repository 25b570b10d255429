"""Loads everything that the report needs from the given runs and histories."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from fastrnn_bench.results.folder import CONFIRMATIONS, RESULTS, RUN, read_description
from fastrnn_bench.results.load import load_results, named_files, to_frame
from fastrnn_bench.results.read import read_results
from fastrnn_bench.results.regression.history import History, read_accepted
from fastrnn_bench.results.schema import ROW_TYPES


@dataclass(frozen=True)
class Archive:
    history: History
    repeats: pd.DataFrame  # the gate's confirmations
    machines: dict[str, dict[str, Any]]  # by run_id


def read_archive(sources: Sequence[Path]) -> Archive:
    files = named_files(sources, RESULTS)
    folders = [file.parent for file in files if file.name == RESULTS]
    repeats = [read_results(folder / CONFIRMATIONS) for folder in folders if (folder / CONFIRMATIONS).exists()]
    descriptions = [read_description(folder) for folder in folders if (folder / RUN).exists()]
    return Archive(
        History(load_results(files), read_accepted(sources)),
        to_frame(repeats, ROW_TYPES),
        {description["run_id"]: description["machine"] for description in descriptions},
    )
