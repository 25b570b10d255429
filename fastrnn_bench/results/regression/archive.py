"""Adds a finished run to a history."""

import shutil
import tempfile
from pathlib import Path

from fastrnn_bench.results.folder import COMPARISONS, CONFIRMATIONS, RESULTS, RUN
from fastrnn_bench.text import writing


def add_to_history(run: Path, history: Path) -> None:
    """Copies the run without its samples and plots. It arrives whole or not at all, as readers skip hidden folders."""
    with writing(history / run.name):
        history.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=history, prefix=".", suffix=".draft") as scratch:
            draft = Path(scratch, run.name)
            draft.mkdir()
            for name in RESULTS, RUN, CONFIRMATIONS, COMPARISONS:
                if (run / name).exists():
                    shutil.copyfile(run / name, draft / name)
            draft.rename(history / run.name)
