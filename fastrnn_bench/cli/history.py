"""`bench history`."""

from pathlib import Path

import click


@click.command("history")
@click.argument("action", type=click.Choice(["fetch", "push"]))
@click.argument("folder", metavar="DIR", type=click.Path(path_type=Path, file_okay=False))
@click.option("--branch", metavar="NAME", default="bench-history", show_default=True, help="A branch of origin.")
def history_command(action: str, folder: Path, branch: str) -> None:
    """Fetch a history from its branch into DIR, or push what changed there."""
    from fastrnn_bench.results.regression.branch import fetch_history, push_history

    {"fetch": fetch_history, "push": push_history}[action](folder, branch)
