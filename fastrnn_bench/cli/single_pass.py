"""What `bench verify` and `bench profile` share: they go through a plan once, and write files of their own."""

from __future__ import annotations

import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from fastrnn_bench.cli.flags import parse_flags
from fastrnn_bench.errors import InputError
from fastrnn_bench.measure.planning.config import load_config
from fastrnn_bench.measure.planning.options import Options
from fastrnn_bench.results.schema import FAULTS

if TYPE_CHECKING:
    from fastrnn_bench.measure.manager.process import Reply
    from fastrnn_bench.measure.planning.plan import Plan
    from fastrnn_bench.measure.planning.task import Task

out_flag = click.option("--out", metavar="DIR", help="The folder to write to.  [default: a new one under results/]")


def open_single_pass(config: str | None, values: dict[str, Any], defaults: Options | None = None) -> tuple[Plan, Path]:
    """The plan, and the folder for its files, which does not exist yet if the options are refused."""
    flags, loaded = parse_flags(values), None if config is None else load_config(config)

    from fastrnn_bench.measure.manager.session import new_run_id
    from fastrnn_bench.measure.planning.plan import SHRUNK_NOTICE, make_plan

    plan = make_plan(flags, loaded, defaults)
    if plan.shrunk:
        click.echo(SHRUNK_NOTICE, err=True)
    return plan, Path(plan.out or f"results/{new_run_id()}-{click.get_current_context().info_name}")


def claim(folder: Path, names: list[str]) -> None:
    """Makes sure, before any work, that these files can be written and replace nothing."""
    for name in names:
        if (folder / name).exists():
            raise InputError(f"{folder / name} already exists. Choose another --out.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(f"cannot write to the folder {folder}: {error.strerror}") from None


def describe(task: Task) -> dict[str, Any]:
    """The columns that say whose results these are."""
    from fastrnn_bench.models import registry

    return {"group": registry.models()[task.model].group, **task.columns, "case_name": task.case_name}


def show_traceback(task: Task, reply: Reply) -> None:
    if reply.traceback:
        click.echo(f"{task.model} failed:\n{reply.traceback}", err=True)


def conclude(statuses: Sequence[str], written: str, verb: str) -> int:
    """Prints the last line, and returns the exit status."""
    counts = ", ".join(f"{count} {status}" for status, count in Counter(statuses).most_common())
    click.echo(f"\n{counts}. Wrote {written}")
    if any(status in FAULTS for status in statuses):
        return 1
    if "ok" not in statuses:
        click.echo(f"Error: nothing could be {verb}", err=True)
        return 1
    return 0
