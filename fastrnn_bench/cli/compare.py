"""`bench compare`."""

from pathlib import Path
from typing import Any

import click

from fastrnn_bench.cli.commit_flags import commit_flags, interruptible, run_keywords
from fastrnn_bench.cli.flags import given_flags, option_flag
from fastrnn_bench.cli.progress import say
from fastrnn_bench.cli.verdict_flags import memory_threshold_flag, summary_flag, threshold_flag
from fastrnn_bench.errors import InputError
from fastrnn_bench.measure.planning.options import Options
from fastrnn_bench.repository import require_commit


@click.command("compare")
@click.argument("old")
@click.argument("new")
@threshold_flag
@memory_threshold_flag
@summary_flag
@click.option("--across-devices", is_flag=True, help="Compare runs from different devices.")
@click.option("--commits", is_flag=True, help="OLD and NEW are commits: measure both now. The flags below need this.")
@commit_flags
@option_flag("rounds", "N", "Rounds of each commit, measured in turn.")
def compare_command(
    old: str,
    new: str,
    threshold: float,
    memory_threshold: float | None,
    summary: Path | None,
    across_devices: bool,
    commits: bool,
    config: str | None,
    **values: Any,
) -> None:
    """Show two runs, or two commits, side by side: faster, slower, same, or too noisy to tell, and their memory."""
    from fastrnn_bench.measure.commits.alternation import measure_both
    from fastrnn_bench.report.comparison import comparison_page, run_title
    from fastrnn_bench.report.page import publish
    from fastrnn_bench.report.provenance import differences
    from fastrnn_bench.results.compare import compare
    from fastrnn_bench.results.folder import RESULTS, RUN, read_description
    from fastrnn_bench.results.load import load_run, named_files

    descriptions: list[dict[str, Any]] = [{}, {}]
    if commits:
        ends, rounds = [require_commit(old), require_commit(new)], values["rounds"] or Options.rounds
        with interruptible():
            runs = measure_both(ends, run_keywords(config, values), rounds, say)
        titles = [run_title(run, str(commit)) for run, commit in zip(runs, ends, strict=True)]
    elif config or given_flags(values).explicit:
        raise InputError("the options of a run need --commits")
    else:
        runs = [load_run(old), load_run(new)]
        titles = [run_title(run, run["run_id"].iloc[0]) for run in runs]
        files = (named_files(source, RESULTS)[0] for source in (old, new))
        descriptions = [
            read_description(file.parent) if file.name == RESULTS and file.with_name(RUN).exists() else {}
            for file in files
        ]
    compared = compare(
        runs[0], runs[1], threshold=threshold, memory_threshold=memory_threshold, across_devices=across_devices
    )
    publish(comparison_page(titles, list(differences(runs, descriptions)), compared), summary)
