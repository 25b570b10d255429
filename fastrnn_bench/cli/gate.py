"""`bench gate`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import click

from fastrnn_bench.cli.flags import plugin_flag
from fastrnn_bench.cli.threshold import threshold_flag
from fastrnn_bench.errors import InputError
from fastrnn_bench.text import write_output

if TYPE_CHECKING:
    from collections.abc import Sequence

    from fastrnn_bench.report.page import Block
    from fastrnn_bench.results.regression.gate import Judgement


@click.command("gate")
@click.argument("new", type=click.Path(path_type=Path))
@click.option("--history", metavar="DIR", required=True, type=click.Path(path_type=Path), help="The earlier runs.")
@threshold_flag
@click.option("--confirm", is_flag=True, help="Measure suspects twice more, and fail only if both agree.")
@click.option("--accept", "reason", metavar="REASON", help="Record the failures in DIR as intended, and pass.")
@click.option("--allow-empty-history", is_flag=True, help="Pass if DIR holds no run yet.")
@click.option("--summary", metavar="FILE", type=click.Path(path_type=Path), help="Also write the verdict as Markdown.")
@plugin_flag
def gate_command(
    new: Path,
    history: Path,
    threshold: float,
    confirm: bool,
    reason: str | None,
    allow_empty_history: bool,
    summary: Path | None,
    plugin: tuple[str, ...],
) -> int:
    """Judge a run against the earlier runs of a history.

    The exit status is 1 if a series got worse, and 3 if the history says nothing about this run.
    """
    from fastrnn_bench.report.page import Heading
    from fastrnn_bench.report.verdict import verdict_page
    from fastrnn_bench.results.folder import RESULTS, RUN, is_incomplete
    from fastrnn_bench.results.load import load_run, named_files
    from fastrnn_bench.results.regression.gate import CannotJudge, judge
    from fastrnn_bench.results.regression.history import accept, read_history

    if reason is not None and not reason.strip():
        raise InputError("--accept needs a reason")
    if reason and history.is_file():
        raise InputError(f"--accept keeps its record in the history, so {history} has to be a folder")
    run, file = load_run(new), named_files(new, RESULTS)[0]
    if confirm and not (file.name == RESULTS and file.with_name(RUN).exists()):
        raise InputError(f"--confirm needs the run folder, with its {RUN}, and {new} is none")

    try:
        if is_incomplete(file):
            raise CannotJudge(f"the run in {file.parent} is incomplete. Finish it with bench run --resume.")
        judgement = judge(run, read_history(history), threshold, allow_empty_history)
    except CannotJudge as cause:
        _publish([Heading(f"CANNOT JUDGE: {cause}")], summary)
        return 3
    if confirm:
        try:
            judgement = _confirmed(judgement, file.parent, plugin)
        except (InputError, OSError):
            _publish([*verdict_page(judgement), "The suspects could not be confirmed."], summary)
            raise

    notes = []
    if reason and len(judgement.failures):
        notes = [f"The acceptance is recorded in {accept(history, judgement.failures, reason.strip())}"]
        judgement = judgement.accepted(reason.strip())
    elif reason:
        notes = ["Nothing failed, so there is nothing to accept."]
    _publish([*verdict_page(judgement), *notes], summary)
    return int(not judgement.passed)


def _confirmed(judgement: Judgement, folder: Path, plugins: Sequence[str]) -> Judgement:
    """Only this imports torch, and only once there is a suspect."""
    import pandas as pd

    from fastrnn_bench.results.folder import CONFIRMATIONS
    from fastrnn_bench.results.regression.gate import confirm
    from fastrnn_bench.results.write import frame_text
    from fastrnn_bench.text import replace_text

    def measure(suspects: pd.DataFrame) -> pd.DataFrame:
        from fastrnn_bench.cli.progress import ProgressBar
        from fastrnn_bench.measure.manager.confirm import measure_again

        click.echo(f"Measuring again: {', '.join(suspects['model'].unique())}", err=True)
        return measure_again(folder, suspects, plugins, ProgressBar)

    judgement = confirm(judgement, measure)
    if judgement.repeats is not None:
        replace_text(folder / CONFIRMATIONS, frame_text(judgement.repeats))
    return judgement


def _publish(blocks: Sequence[Block], summary: Path | None) -> None:
    from fastrnn_bench.report.page import markdown, show

    show(blocks)
    if summary:
        write_output(summary, markdown(blocks))
