"""`bench show`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import click

from fastrnn_bench.cli.flags import option_flag

if TYPE_CHECKING:
    import pandas as pd


@click.command("show")
@click.argument("run", type=click.Path(path_type=Path))
@option_flag("baseline", "MODEL,...", "Give the speed-ups over this model.", "the run's own")
def show_command(run: Path, baseline: tuple[str, ...] | None) -> None:
    """Print the tables of a run folder or a results.csv again."""
    from fastrnn_bench.results.baselines import rebased
    from fastrnn_bench.results.load import load_run

    results = load_run(run)
    print_tables(rebased(results, baseline) if baseline else results)


def print_tables(results: pd.DataFrame) -> None:
    from rich.console import Console, Group

    from fastrnn_bench.report.page import show
    from fastrnn_bench.report.scoreboard import boards
    from fastrnn_bench.report.scoreboard_page import scoreboard_page
    from fastrnn_bench.report.table import render

    Console().print(Group(*render(results)))
    for board in boards(results):
        show(scoreboard_page(board))
