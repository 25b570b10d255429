"""`bench verify`."""

from contextlib import closing
from typing import Any

import click

from fastrnn_bench.cli.flags import selection_flags, timeout_flag
from fastrnn_bench.cli.single_pass import claim, conclude, describe, open_single_pass, out_flag, show_traceback
from fastrnn_bench.measure.planning.options import interpreting
from fastrnn_bench.results.findings import COLUMNS, VERIFY, records
from fastrnn_bench.results.write import csv_text

INTERPRETED_TIMEOUT_S = 3600.0


@click.command("verify")
@selection_flags
@timeout_flag
@out_flag
def verify_command(config: str | None, **values: Any) -> int:
    """Check every tensor of each model against fp64, without timing.

    Prints a table for each model and writes verify.csv. Without a GPU, TRITON_INTERPRET=1 lets it check the Triton
    models too. The exit status is 1 if a model is wrong, failed or timed out, or if nothing could be checked.
    """
    plan, folder = open_single_pass(config, values, {"timeout": INTERPRETED_TIMEOUT_S} if interpreting() else None)
    claim(folder, [VERIFY])
    if values["phase"] or values["launch"]:
        click.echo("Warning: --phase and --launch choose what to time. The checks are the same, and eager.", err=True)

    from rich.console import Console

    from fastrnn_bench.measure.manager.single_pass import verify_plan
    from fastrnn_bench.report.single_pass import verification

    console, statuses = Console(), []
    with (folder / VERIFY).open("x", encoding="utf-8", newline="") as file, closing(verify_plan(plan)) as replies:
        file.write(csv_text([COLUMNS]))
        file.flush()
        for task, reply in replies:
            file.write(csv_text(records(describe(task), reply.outcome)))
            file.flush()
            show_traceback(task, reply)
            console.print(verification(describe(task), reply.outcome))
            statuses.append(reply.outcome.status)
    return conclude(statuses, str(folder / VERIFY), "checked")
