"""`bench export`."""

import warnings
from pathlib import Path

import click

from fastrnn_bench.errors import known

FORMATS = "github-action-benchmark, bencher-v1, bencher (for a Bencher project on version 0) or markdown."


@click.command("export")
@click.argument("run", type=click.Path(path_type=Path))
@click.option("--format", "name", metavar="F", required=True, help=FORMATS)
def export_command(run: Path, name: str) -> int:
    """Print a run in a format that other dashboards read."""
    from fastrnn_bench.report.export import EXPORTERS
    from fastrnn_bench.report.labels import rankable
    from fastrnn_bench.results.load import load_run

    export = EXPORTERS[known("format", name, EXPORTERS)]
    results = load_run(run)
    untimed = results.drop(rankable(results).index)
    if len(untimed) == len(results):
        click.echo(f"Error: {run} has no times to export", err=True)
        return 1
    if len(untimed):
        warnings.warn(f"some rows of {', '.join(untimed['model'].unique())} have no time to export", stacklevel=1)
    click.echo(export(results), nl=False)
    return 0
