"""What `bench compare --commits` and `bench bisect` share: the flags of `bench run`, passed on to each commit."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import click

from fastrnn_bench.cli.flags import given_flags, option_flag, round_flags, selection_flags, together
from fastrnn_bench.measure.commits.checkout import working_checkout
from fastrnn_bench.measure.planning.options import POINTWISE_OPTIONS

# Every option that tells two series apart has a flag here, so that a command line can name any series.
commit_flags = together(
    selection_flags(),
    click.option("--input-grad/--no-input-grad", default=True, help="Whether the input gets a gradient."),
    *(option_flag(name, "N", "A setting of TorchScript's fuser.") for name in POINTWISE_OPTIONS),
    round_flags,
)


def run_keywords(config: str | None, values: dict[str, Any]) -> dict[str, Any]:
    """The flags that the user typed, as keywords of `fastrnn_bench.run` in a checkout of any commit."""
    flags, checkout = given_flags(values), working_checkout()
    keywords = {name: value for name, value in flags.as_table().items() if name in flags.explicit}
    if flags.plugin:
        keywords["plugin"] = [checkout.portable(path) for path in flags.plugin]
    return keywords | ({"config": checkout.portable(config)} if config else {})


@contextmanager
def interruptible() -> Iterator[None]:
    """Treats SIGTERM as Ctrl-C, so that a cancelled job removes its worktrees too."""
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
