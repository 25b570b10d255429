"""`bench verify`."""

from contextlib import closing
from typing import Any

import click

from fastrnn_bench.cli.flags import given_flags, selection_flags, timeout_flag
from fastrnn_bench.cli.single_pass import (
    open_single_pass,
    out_flag,
    prepare_folder,
    print_summary,
    row_key,
    show_traceback,
)
from fastrnn_bench.measure.planning.options import Options, uses_triton_interpreter
from fastrnn_bench.results.findings import COLUMNS, VERIFY, records

INTERPRETED_TIMEOUT_S = 3600.0


@click.command("verify")
@selection_flags(default_phase="ignored", default_launch="ignored")
@timeout_flag
@out_flag
def verify_command(config: str | None, **values: Any) -> int:
    """Check every tensor of each model against fp64, without timing.

    Prints a table for each model and writes verify.csv. Without a GPU, TRITON_INTERPRET=1 lets it check the Triton
    models too. The exit status is 1 if a model is wrong, failed or timed out, or if nothing could be checked.
    """
    defaults = Options.of(timeout=INTERPRETED_TIMEOUT_S) if uses_triton_interpreter() else None
    plan, folder = open_single_pass(config, values, defaults)
    prepare_folder(folder, [VERIFY])
    if given_flags(values).explicit & {"phase", "launch"}:
        click.echo("Warning: verify ignores --phase and --launch. It always runs every check, eagerly.", err=True)

    from rich.console import Console

    from fastrnn_bench.measure.manager.single_pass import verify_plan
    from fastrnn_bench.report.single_pass import verification
    from fastrnn_bench.results.write import csv_text

    console, statuses = Console(), []
    with (folder / VERIFY).open("x", encoding="utf-8", newline="") as file, closing(verify_plan(plan)) as replies:
        file.write(csv_text([COLUMNS]))
        file.flush()
        for task, reply in replies:
            file.write(csv_text(records(row_key(task), reply.outcome)))
            file.flush()
            show_traceback(task, reply)
            console.print(verification(row_key(task), reply.outcome))
            statuses.append(reply.outcome.status)
    return print_summary(statuses, str(folder / VERIFY), "checked")
