"""`bench report`."""

from pathlib import Path
from typing import Any

import click

from fastrnn_bench.cli.verdict_flags import memory_threshold_flag, rules_flag, threshold_flag
from fastrnn_bench.text import write_output


@click.command("report")
@click.argument("runs", metavar="RUN...", nargs=-1, required=True, type=click.Path(path_type=Path))
@click.option("--out", metavar="FILE", default="report.html", show_default=True, type=click.Path(path_type=Path))
@threshold_flag
@memory_threshold_flag
@rules_flag
def report_command(runs: tuple[Path, ...], out: Path, **limits: Any) -> None:
    """Write one HTML file on some runs, or on a whole history."""
    from fastrnn_bench.report.html.document import html_report
    from fastrnn_bench.results.folder import RESULTS
    from fastrnn_bench.results.load import named_files
    from fastrnn_bench.results.regression.history import read_runs
    from fastrnn_bench.results.regression.policy import read_policy

    policy = read_policy(**limits)
    write_output(out, html_report(read_runs(named_files(runs, RESULTS), runs), policy))
    click.echo(out)
