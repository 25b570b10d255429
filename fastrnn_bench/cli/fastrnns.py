"""`bench fastrnns`."""

import click

from fastrnn_bench.cli.flags import command_line
from fastrnn_bench.cli.progress import ProgressBar
from fastrnn_bench.fastrnns.command import main


@click.command("fastrnns", add_help_option=False, context_settings={"ignore_unknown_options": True})
@click.argument("words", nargs=-1, type=click.UNPROCESSED)
def fastrnns_command(words: tuple[str, ...]) -> int:
    """Replace `python -m fastrnns.bench`, with the same flags and output."""
    return main(words, command_line(), ProgressBar)
