"""`bench gate`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from fastrnn_bench.cli.commit_flags import interruptible
from fastrnn_bench.cli.flags import plugin_flag
from fastrnn_bench.cli.progress import ProgressBar, say
from fastrnn_bench.cli.verdict_flags import memory_threshold_flag, rules_flag, summary_flag, threshold_flag
from fastrnn_bench.errors import InputError

if TYPE_CHECKING:
    from collections.abc import Sequence

    import pandas as pd

    from fastrnn_bench.results.regression.gate import Judgement
    from fastrnn_bench.results.regression.policy import Pattern


@click.command("gate")
@click.argument("new", type=click.Path(path_type=Path))
@click.option("--history", metavar="DIR", required=True, type=click.Path(path_type=Path), help="The earlier runs.")
@threshold_flag
@memory_threshold_flag
@rules_flag
@click.option("--confirm", is_flag=True, help="Measure suspects again, against their last good commit if possible.")
@click.option("--accept", "reason", metavar="REASON", help="Record the failures in DIR as intended.")
@click.option("--only", metavar="PATTERN", multiple=True, help="Accept only these, such as 'triton, phase=train'.")
@click.option("--allow-empty-history", is_flag=True, help="Pass if DIR holds no run yet.")
@summary_flag
@plugin_flag
def gate_command(
    new: Path,
    history: Path,
    confirm: bool,
    reason: str | None,
    only: tuple[str, ...],
    allow_empty_history: bool,
    summary: Path | None,
    plugin: tuple[str, ...],
    **limits: Any,
) -> int:
    """Judge a run against the earlier runs of a history.

    The exit status is 1 if a series got worse, and 3 if the history says nothing about this run.
    """
    from fastrnn_bench.report.page import Heading, publish
    from fastrnn_bench.report.verdict import verdict_page
    from fastrnn_bench.results.folder import RESULTS, RUN, is_incomplete
    from fastrnn_bench.results.load import load_run, named_files
    from fastrnn_bench.results.regression.gate import CannotJudge, judge
    from fastrnn_bench.results.regression.history import read_history
    from fastrnn_bench.results.regression.policy import Pattern, read_policy

    check_acceptance(reason, only, history)
    policy, patterns = read_policy(**limits), [Pattern(text) for text in only]
    run_id, file = load_run(new)["run_id"].iloc[0], named_files(new, RESULTS)[0]
    if confirm and not (file.name == RESULTS and file.with_name(RUN).exists()):
        raise InputError(f"--confirm needs the run folder, with its {RUN}, and {new} is none")

    try:
        if is_incomplete(file):
            raise CannotJudge(f"the run in {file.parent} is incomplete. Finish it with bench run --resume.")
        judgement = judge(run_id, read_history(history, file), policy, allow_empty_history)
    except CannotJudge as cause:
        publish([Heading(f"CANNOT JUDGE: {cause}")], summary)
        return 3

    notes: list[str] = []
    try:
        if confirm:
            judgement = _confirmed(judgement, file.parent, plugin, notes)
        if reason:
            judgement = _accepted(judgement, history, reason.strip(), patterns, notes)
    finally:  # an error still leaves the verdict so far
        publish([*verdict_page(judgement), *notes], summary)
    return int(not judgement.passed)


def check_acceptance(reason: str | None, only: Sequence[str], history: Path) -> None:
    if reason is not None and not reason.strip():
        raise InputError("--accept needs a reason")
    if only and not reason:
        raise InputError("--only needs --accept")
    if reason and history.is_file():
        raise InputError(f"--accept keeps its record in the history, so {history} has to be a folder")


def _confirmed(judgement: Judgement, folder: Path, plugins: Sequence[str], notes: list[str]) -> Judgement:
    from fastrnn_bench.measure.commits.last_good import LastGoodComparer
    from fastrnn_bench.results.regression.gate import confirm
    from fastrnn_bench.results.regression.history import save_evidence

    def repeat(suspects: pd.DataFrame) -> pd.DataFrame:
        from fastrnn_bench.measure.manager.confirm import measure_again  # only this imports torch

        say(f"Measuring again: {', '.join(suspects['model'].unique())}")
        return measure_again(folder, suspects, plugins, ProgressBar)

    compare = LastGoodComparer(judgement, folder, plugins, say)
    try:
        with interruptible():
            judgement, repeats, comparisons = confirm(judgement, compare, repeat)
    except (InputError, OSError, KeyboardInterrupt):
        notes.append("The suspects could not be confirmed.")
        raise
    save_evidence(folder, repeats, comparisons)
    notes += [f"Some series could not be compared with their last good commit: {why}." for why in compare.obstacles]
    return judgement


def _accepted(judgement: Judgement, history: Path, reason: str, only: list[Pattern], notes: list[str]) -> Judgement:
    """A series that only warns is accepted only if a pattern names it."""
    from fastrnn_bench.results.regression.history import accept

    worse, matched = judgement.worse, []
    for pattern in only:
        if not (found := pattern.matches(worse)).any():
            raise InputError(f"nothing that got worse matches --only {pattern.text!r}, so nothing was accepted")
        matched += list(worse.index[found])
    chosen = worse[worse.index.isin(matched)] if only else judgement.failures
    if chosen.empty:
        notes.append("Nothing failed, so there is nothing to accept.")
        return judgement
    notes.append(f"The acceptance is recorded in {accept(history, chosen, reason)}")
    return judgement.accepted(chosen, reason)
