"""Measures one round at a time with the code of one commit. server.py is the program that it starts."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import tomli_w

from fastrnn_bench.measure.commits.checkout import Checkout, temporary_checkout, working_checkout
from fastrnn_bench.repository import short_hash
from fastrnn_bench.results.folder import read_description
from fastrnn_bench.results.load import load_results
from fastrnn_bench.results.schema import CASE, SIZES

OptionTable = dict[str, Any]  # a run's options, as run.json records them


class CannotRun(Exception):
    """The commit gives no rows at all: its code does not import, say, or it lacks the plugin or the model."""


class Round(NamedTuple):
    rows: pd.DataFrame
    options: OptionTable  # any commit can measure the same rows with these


class CommitRunner:
    def __init__(self, checkout: Checkout, connection: Connection, scratch: Path, name: str) -> None:
        self.name = name
        self._checkout, self._connection, self._scratch = checkout, connection, scratch

    def run(self, keywords: dict[str, Any]) -> Round:
        """One round with those keywords of `fastrnn_bench.run`."""
        out = Path(tempfile.mkdtemp(dir=self._scratch))
        try:
            self._connection.send(keywords | {"rounds": 1, "out": str(out)})
            error = self._connection.recv()
        except (EOFError, ConnectionError):
            error = "its process ended"
        if error is not None:
            raise CannotRun(error)
        options = read_description(out)["options"]
        plugins = [self._checkout.portable(path) for path in options.get("plugin", [])]
        return Round(load_results(out), options | {"plugin": plugins})

    def run_rows(self, options: OptionTable, rows: pd.DataFrame) -> pd.DataFrame:
        """One round of those rows of a run that had those options. A few more rows of their cases may come with it."""
        config = self._scratch / "rows.toml"
        config.write_text(tomli_w.dumps({"case": list(_cases(options, rows))}), encoding="utf-8")
        return self.run({"config": str(config), "device": options["device"], "plugin": options["plugin"] or None}).rows


@contextmanager
def commit_runner(commit: str | None) -> Iterator[CommitRunner]:
    """With None, it measures the working directory as it is. Leaving the block ends every process that it started."""
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="fastrnn-rounds-")))
        checkout = stack.enter_context(temporary_checkout(commit)) if commit else working_checkout()
        connection, child_end = Pipe()
        with child_end:
            process = subprocess.Popen(
                [sys.executable, "-P", Path(__file__).with_name("server.py"), str(child_end.fileno())],
                pass_fds=[child_end.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=2,  # whatever a plugin prints goes to stderr
                cwd=checkout.folder,
                env=os.environ | {"PYTHONPATH": checkout.python_path()},
                start_new_session=True,  # Ctrl-C misses it, so that it prints no traceback
            )
        stack.enter_context(process)
        stack.enter_context(connection)
        stack.callback(process.kill)  # its workers end with it
        yield CommitRunner(checkout, connection, scratch, short_hash(commit) if commit else "the working directory")


def _cases(options: OptionTable, rows: pd.DataFrame) -> Iterator[OptionTable]:
    """The tables of a config file, with a case for each model and shape."""
    # A model is measured without its baseline here.
    cases = {case["name"]: {name: case[name] for name in case if name != "baseline"} for case in options["case"]}
    for number, (_, own) in enumerate(rows.groupby(["case_name", "model", *CASE], sort=False)):
        chosen = {name: own[name].unique().tolist() for name in (*SIZES, "precision", "launch", "phase")}
        yield cases[own["case_name"].iloc[0]] | chosen | {"name": str(number), "models": [own["model"].iloc[0]]}
