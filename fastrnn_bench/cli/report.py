"""`bench report`."""

from pathlib import Path

import click

from fastrnn_bench.cli.threshold import threshold_flag
from fastrnn_bench.text import write_output


@click.command("report")
@click.argument("runs", metavar="RUN...", nargs=-1, required=True, type=click.Path(path_type=Path))
@click.option("--out", metavar="FILE", default="report.html", show_default=True, type=click.Path(path_type=Path))
@threshold_flag
def report_command(runs: tuple[Path, ...], out: Path, threshold: float) -> None:
    """Write one HTML file on some runs, or on a whole history."""
    from fastrnn_bench.report.html.archive import read_archive
    from fastrnn_bench.report.html.document import html_report

    write_output(out, html_report(read_archive(runs), threshold))
    click.echo(out)
