"""Measures the gate's doubtful rows against their last good commit, on this machine, now."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pandas as pd

from fastrnn_bench.errors import InputError
from fastrnn_bench.measure.commits.alternation import Alternation, Say
from fastrnn_bench.measure.commits.checkout import working_checkout
from fastrnn_bench.measure.commits.runner import CannotRun, CommitRunner, OptionTable, commit_runner
from fastrnn_bench.repository import find_commit, short_hash
from fastrnn_bench.results.folder import MACHINE_COLUMNS, read_description
from fastrnn_bench.results.regression import paired
from fastrnn_bench.results.regression.causes import last_good_nights
from fastrnn_bench.results.regression.gate import Judgement
from fastrnn_bench.results.regression.history import COMPARISON_TYPES
from fastrnn_bench.results.regression.noise import upper_median


class LastGoodComparer:
    """Calling it is a `gate.MeasureRows`. `plugins`, if given, replace the run's recorded paths."""

    def __init__(self, judgement: Judgement, run: Path, plugins: Sequence[str], say: Say) -> None:
        self._judgement, self._run, self._plugins, self._say = judgement, run, plugins, say
        self.obstacles: dict[str, None] = {}  # why some rows could not be compared

    def __call__(self, rows: pd.DataFrame) -> pd.DataFrame:
        compared = []
        with ExitStack() as stack:
            tonight = None
            for good, own in self._by_good_commit(rows):
                self._say(f"Comparing with {short_hash(good)}: {', '.join(own['model'].unique())}")
                tonight = tonight or stack.enter_context(commit_runner(None))
                try:
                    with commit_runner(good) as old:
                        compared.append(self._compare((old, tonight), own).assign(good_commit=good))
                except CannotRun as cause:
                    self.obstacles[f"measuring {short_hash(good)} failed: {cause}"] = None
        return pd.concat(compared)[list(COMPARISON_TYPES)] if compared else self._judgement.history.comparisons[:0]

    def _by_good_commit(self, rows: pd.DataFrame) -> Iterator[tuple[str, pd.DataFrame]]:
        groups: dict[str, list[pd.DataFrame]] = {}
        for then, own in last_good_nights(self._judgement, rows):
            if obstacle := self._obstacle(then, own.iloc[0]):
                self.obstacles[obstacle] = None
            else:
                groups.setdefault(then["commit"], []).append(own)
        return ((good, pd.concat(parts)) for good, parts in groups.items())

    def _obstacle(self, then: pd.Series, now: pd.Series) -> str:
        """Why the two nights' commits might not be all that tells their code apart, or cannot be measured here."""
        old, new = (self._judgement.history.software(row) for row in (then, now))
        head = find_commit("HEAD")
        if head is None or head.hash != now["commit"]:
            return "the working directory is not a checkout of this run's commit"
        if not old.commit:
            return "that night had no commit, or had uncommitted changes"
        if changed := old.changes(new):
            return f"{' and '.join(changed)} changed since then"
        if find_commit(old.commit) is None:
            return f"the repository lacks {short_hash(old.commit)}, as a shallow clone would"
        if any(Path(plugin).is_absolute() for plugin in self._options()["plugin"]):
            return "a plugin lies outside the repository"
        return ""

    def _options(self) -> OptionTable:
        options = read_description(self._run)["options"]
        checkout, plugins = working_checkout(), self._plugins or options.get("plugin", [])
        return options | {"plugin": [checkout.portable(os.path.relpath(plugin)) for plugin in plugins]}

    def _compare(self, runners: tuple[CommitRunner, CommitRunner], rows: pd.DataFrame) -> pd.DataFrame:
        run, thresholds = self._judgement.rows, rows[["threshold", "memory_threshold"]].to_numpy().T
        noise = paired.round_noise(run["time_ms"].to_numpy(), run["low_ms"].to_numpy())
        alternation = Alternation(runners, self._options(), rows, self._say)
        rounds = paired.measure_until_decided(alternation, thresholds, noise)
        for name in MACHINE_COLUMNS:
            if (here := alternation.latest[name].iloc[0]) != (there := rows[name].iloc[0]):
                raise InputError(f"cannot confirm the run here: its {name} is {there}, not {here}")
        time, memory = rounds.decisions(thresholds, noise)
        return rows.assign(
            **{name: upper_median(values) for name, values in vars(rounds).items()},
            rounds=np.isfinite(rounds.old_ms + rounds.new_ms).sum(axis=1),
            time_decision=time,
            memory_decision=memory,
        )
