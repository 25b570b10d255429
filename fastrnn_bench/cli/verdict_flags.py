"""The flags that say how large a change has to be to count, and where a verdict is written."""

from pathlib import Path

import click

from fastrnn_bench.results.threshold import parse_threshold

threshold_flag = click.option(
    "--threshold",
    metavar="PERCENT",
    type=parse_threshold,
    default="5%",
    show_default=True,
    help="The smallest change that counts. A bare number below 1 is a fraction.",
)
memory_threshold_flag = click.option(
    "--memory-threshold",
    metavar="PERCENT",
    type=parse_threshold,
    help="The smallest change of peak memory that counts.  [default: the threshold]",
)
rules_flag = click.option(
    "--rules", metavar="FILE", type=click.Path(path_type=Path), help="TOML: other thresholds, and what only warns."
)
summary_flag = click.option(
    "--summary", metavar="FILE", type=click.Path(path_type=Path), help="Also write the result as Markdown."
)
