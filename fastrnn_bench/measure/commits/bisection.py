"""Finds the first commit at which some rows got slower, took more memory, or broke.

The two ends are compared first, which shows the rows that changed, by how much, and how noisy they are. Each commit in
between is then measured in turn with the good end, so a machine that drifts during the search does not mislead it.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fastrnn_bench.errors import InputError
from fastrnn_bench.measure.commits.alternation import Alternation, Say
from fastrnn_bench.measure.commits.runner import CannotRun, CommitRunner, OptionTable, Round, commit_runner
from fastrnn_bench.repository import Commit, git, require_commit, short_hash, try_git
from fastrnn_bench.results.load import valid_times
from fastrnn_bench.results.regression import paired
from fastrnn_bench.results.regression.noise import Floats
from fastrnn_bench.results.schema import NOT_WORSE, UNDECIDED, WORSE

GOOD, BAD, SKIPPED = "good", "bad", "skipped"

_MIN_NOISE = 0.003  # a few rounds can agree better than the next one will
_SAME_SIGMAS = 2.5  # within this many standard errors of one end, a commit is as fast as that end
_CUT_SIGMAS = 3  # a round's σ times this is the smallest change that a few rounds show clearly


class NothingToFind(Exception):
    """The bad end is not clearly worse than the good one."""


class Settings(NamedTuple):
    threshold: float
    memory_threshold: float
    min_rounds: int
    progress: Say  # is told of each round

    @property
    def thresholds(self) -> Floats:
        """A column: for time, and for memory."""
        return np.array([[self.threshold], [self.memory_threshold]])


class Step(NamedTuple):
    verdict: str
    reason: str


@dataclass(frozen=True)
class Regression:
    """How the bad end differs from the good one. Each array has a column for each of `rows`.

    `size` and `noise` have a row for time and one for memory, as logarithms. `size` is NaN where nothing got worse.
    """

    rows: pd.DataFrame
    broke: np.ndarray
    size: Floats
    noise: Floats
    cannot_run: bool = False  # the bad end gives no rows at all


def bisect(good: Commit, bad: Commit, keywords: dict[str, Any], settings: Settings, say: Say) -> list[Commit]:
    """The first bad commit, or all that could be if some were skipped. `keywords` are those of `fastrnn_bench.run`."""
    if good == bad or try_git("merge-base", "--is-ancestor", good.hash, bad.hash) is None:
        raise InputError(f"the good commit {short_hash(good.hash)} is not an ancestor of {short_hash(bad.hash)}")
    with commit_runner(good.hash) as reference:
        with commit_runner(bad.hash) as runner:
            settings.progress(f"Round 1: measuring at {reference.name}")
            first = _first_round(reference, good, keywords)
            regression = _compare_ends((reference, runner), first, settings, say)
        goods, skipped = [good], set()
        while untested := [each for each in _candidates(bad, goods) if each != bad and each not in skipped]:
            with commit_runner(untested[0].hash) as runner:
                step = _test((reference, runner), first.options, regression, settings)
            say(f"{untested[0]}: {step.verdict} ({step.reason})")
            if step.verdict == GOOD:
                goods.append(untested[0])
            elif step.verdict == BAD:
                bad = untested[0]
            else:
                skipped.add(untested[0])
    return _candidates(bad, goods)


def _candidates(bad: Commit, goods: list[Commit]) -> list[Commit]:
    """The commits that may be the first bad one. Git puts those first that halve the rest best, also across merges."""
    lines = git("rev-list", "--bisect-all", bad.hash, *(f"^{good.hash}" for good in goods), "--").splitlines()
    return [require_commit(line.split()[0]) for line in lines]


def _first_round(reference: CommitRunner, good: Commit, keywords: dict[str, Any]) -> Round:
    """The rows that have a time at the good end."""
    try:
        rows, options = reference.run(keywords)
    except CannotRun as cause:
        raise InputError(f"the good commit {good} cannot run: {cause}") from None
    timed = rows[valid_times(rows).notna()]
    if timed.empty:
        raise InputError(f"no row has a time at the good commit {good}: {rows['message'].iloc[0]}")
    return Round(timed, options)


def _compare_ends(runners: tuple[CommitRunner, CommitRunner], first: Round, settings: Settings, say: Say) -> Regression:
    rows, thresholds = first.rows, settings.thresholds.repeat(len(first.rows), axis=1)
    try:
        rounds = paired.measure_until_decided(
            Alternation(runners, first.options, rows, settings.progress, rows), thresholds, 0, settings.min_rounds
        )
    except CannotRun as cause:
        say(f"Looking for the first commit that cannot run. The bad one cannot: {cause}")
        unknown = np.full((2, len(rows)), np.nan)
        return Regression(rows, np.ones(len(rows), bool), unknown, unknown, cannot_run=True)

    change, decisions = rounds.changes(0), rounds.decisions(thresholds, 0)
    size, broke = np.where(decisions == WORSE, change.size, np.nan), _broke(rounds)
    changed = broke | (decisions == WORSE).any(axis=0)
    if not changed.any():
        worst = np.argmax(np.nan_to_num(change.size[0], nan=-np.inf))
        raise NothingToFind(
            f"the difference is within the noise, or under the threshold of {100 * settings.threshold:g}%. "
            f"The largest is {np.expm1(change.size[0, worst]):+.1%} ± {change.error[0, worst]:.1%} "
            f"after {change.rounds[0, worst]} rounds, for {_name(rows.iloc[worst])}"
        )
    for place in np.flatnonzero(changed):
        say(f"{_name(rows.iloc[place])}: {'broken' if broke[place] else _describe(size[:, [place]])} at the bad commit")
    noise = np.fmax(change.error * np.sqrt(change.rounds / 2), _MIN_NOISE)
    return Regression(rows[changed], broke[changed], size[:, changed], noise[:, changed])


def _test(
    runners: tuple[CommitRunner, CommitRunner],
    options: OptionTable,
    regression: Regression,
    settings: Settings,
) -> Step:
    def undecided(rounds: paired.Rounds) -> np.ndarray:
        decisions = _decisions(rounds, regression, settings.thresholds)
        return (decisions == UNDECIDED).any(axis=0) & ~(decisions == WORSE).any()

    alternation = Alternation(runners, options, regression.rows, settings.progress)
    try:
        rounds = paired.measure_while(alternation, len(regression.rows), undecided, settings.min_rounds)
    except CannotRun as cause:
        return Step(BAD if regression.cannot_run else SKIPPED, f"cannot run: {cause}")

    broke, decisions = _broke(rounds), _decisions(rounds, regression, settings.thresholds)
    if (broke & regression.broke).any():
        return Step(BAD, "broken")
    sizes = _describe(np.where(np.isnan(regression.size), np.nan, rounds.changes(0).size))
    if (decisions == WORSE).any():
        return Step(BAD, sizes)
    if broke.any():
        return Step(SKIPPED, f"{_name(regression.rows[broke].iloc[0])} has no time")
    return Step(SKIPPED, f"{sizes}, too noisy to tell") if (decisions == UNDECIDED).any() else Step(GOOD, sizes)


def _decisions(rounds: paired.Rounds, regression: Regression, thresholds: Floats) -> np.ndarray:
    """Whether each quantity that is worse at the bad end is worse here too.

    The cut is the threshold, or more on a noisy machine, but at most half of the regression. A single round decides if
    it looks just like one of the ends, which a spike rarely does.
    """
    change, half = rounds.changes(regression.noise), regression.size / 2
    cut = np.minimum(np.maximum(np.log1p(thresholds), _CUT_SIGMAS * regression.noise), half)
    slack = _SAME_SIGMAS * change.error
    like_good = (abs(change.size) <= slack) & (slack < cut)
    like_bad = (abs(change.size - regression.size) <= slack) & (slack < regression.size - cut)
    return np.select([np.isnan(half) | like_good, like_bad], [NOT_WORSE, WORSE], paired.decide(change, cut))


def _broke(rounds: paired.Rounds) -> np.ndarray:
    return (np.isfinite(rounds.old_ms) & np.isnan(rounds.new_ms)).sum(axis=1) > 0


def _describe(sizes: Floats) -> str:
    """The largest change of time, and of memory."""
    largest = zip(("time", "memory"), np.expm1(np.fmax.reduce(sizes, axis=1)), strict=True)
    return ", ".join(f"{name} {size:+z.1%}" for name, size in largest if np.isfinite(size)) or "runs"


def _name(row: pd.Series) -> str:
    sizes = f"T {row['seq_len']}, B {row['batch']}, I {row['input_size']}, H {row['hidden_size']}, L {row['layers']}"
    return f"{row['model']} ({row['phase']}, {row['launch']}, {sizes}, {row['precision']})"
