"""`bench bisect`."""

from functools import partial
from typing import Any

import click

from fastrnn_bench.cli.commit_flags import commit_flags, interruptible, run_keywords
from fastrnn_bench.cli.flags import option_flag
from fastrnn_bench.cli.verdict_flags import memory_threshold_flag, threshold_flag
from fastrnn_bench.repository import require_commit
from fastrnn_bench.text import printable


@click.command("bisect")
@click.argument("good")
@click.argument("bad")
@threshold_flag
@memory_threshold_flag
@commit_flags
@option_flag("rounds", "N", "The least number of rounds for each commit.", "as few as give a clear answer")
def bisect_command(
    good: str,
    bad: str,
    threshold: float,
    memory_threshold: float | None,
    config: str | None,
    rounds: int | None,
    **values: Any,
) -> int:
    """Find the first commit after GOOD at which the chosen rows got slower, took more memory, or broke.

    The last line is that commit's hash and subject. The exit status is 3 if BAD is not clearly worse than GOOD, or if
    commits that cannot run hide the answer.
    """
    from fastrnn_bench.measure.commits.bisection import NothingToFind, Settings, bisect

    def say(line: str) -> None:
        click.echo(printable(line))

    memory_threshold = threshold if memory_threshold is None else memory_threshold
    settings = Settings(threshold, memory_threshold, rounds or 1, progress=partial(click.echo, err=True))
    try:
        with interruptible():
            ends = require_commit(good), require_commit(bad)
            found = bisect(*ends, run_keywords(config, values), settings, say)
    except NothingToFind as cause:
        say(f"There is nothing to find: {cause}.")
        return 3
    say(
        "The first bad commit is:" if len(found) == 1 else "Commits were skipped, so the first bad one is any of these:"
    )
    for commit in found:
        say(f"{commit.hash} {commit.subject}")
    return 0 if len(found) == 1 else 3
