"""What `bench verify` and `bench profile` share: each runs a plan once, and writes its own kind of files."""

from __future__ import annotations

import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from fastrnn_bench.cli.flags import given_flags, option_flag
from fastrnn_bench.errors import InputError
from fastrnn_bench.measure.planning.config import load_config
from fastrnn_bench.measure.planning.options import Options
from fastrnn_bench.results.schema import FAULTS

if TYPE_CHECKING:
    from fastrnn_bench.measure.messages import Reply
    from fastrnn_bench.measure.planning.plan import Plan
    from fastrnn_bench.measure.planning.task import Task

out_flag = option_flag("out", "DIR", "The folder to write to.", "a new one under results/")


def open_single_pass(config: str | None, values: dict[str, Any], defaults: Options | None = None) -> tuple[Plan, Path]:
    """The plan, and the folder for its files. The folder is not created yet, so bad options leave nothing behind."""
    flags, loaded = given_flags(values), None if config is None else load_config(config)

    from fastrnn_bench.measure.manager.session import new_run_id
    from fastrnn_bench.measure.planning.plan import SMALL_PRESET_NOTICE, make_plan

    plan = make_plan(flags, loaded, defaults)
    if plan.uses_small_preset:
        click.echo(SMALL_PRESET_NOTICE, err=True)
    return plan, Path(plan.out or f"results/{new_run_id()}-{click.get_current_context().info_name}")


def prepare_folder(folder: Path, names: list[str]) -> None:
    """Creates the folder, and checks before any work that these files can be written without replacing anything."""
    for name in names:
        if (folder / name).exists():
            raise InputError(f"{folder / name} already exists. Choose another --out.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(f"cannot write to the folder {folder}: {error.strerror}") from None


def row_key(task: Task) -> dict[str, Any]:
    """The columns that identify a task's results."""
    from fastrnn_bench.models import registry

    return {"group": registry.models()[task.model].group, **task.columns, "case_name": task.case_name}


def show_traceback(task: Task, reply: Reply) -> None:
    if reply.traceback:
        click.echo(f"{task.model} failed:\n{reply.traceback}", err=True)


def print_summary(statuses: Sequence[str], written: str, verb: str) -> int:
    """Prints how many tasks ended with each status, and returns the exit status."""
    counts = ", ".join(f"{count} {status}" for status, count in Counter(statuses).most_common())
    click.echo(f"\n{counts}. Wrote {written}")
    if any(status in FAULTS for status in statuses):
        return 1
    if "ok" not in statuses:
        click.echo(f"Error: nothing could be {verb}", err=True)
        return 1
    return 0
