"""`bench run`."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click

from fastrnn_bench.cli.flags import command_line, given_flags, option_flag, round_flags, selection_flags
from fastrnn_bench.cli.progress import ProgressBar, say
from fastrnn_bench.cli.show import print_tables
from fastrnn_bench.measure.planning.config import Config, load_config
from fastrnn_bench.measure.planning.options import Options
from fastrnn_bench.results.schema import FAULTS


@click.command("run")
@selection_flags()
@option_flag("baseline", "MODEL,...", "Give the speed-ups over this model.", "torch's own")
@option_flag("rounds", "N", "How many fresh processes measure each row.")
@round_flags
@option_flag("out", "DIR", "The run folder.", "results/<run_id>")
@click.option("--resume", is_flag=True, help="Finish the interrupted run in --out.")
@click.option("--slurm", "partition", metavar="PARTITION", help="Send each case to Slurm as a job, and wait for them.")
def run_command(config: str | None, resume: bool, partition: str | None, **values: Any) -> int:
    """Measure, print a table and write a run folder.

    A list of sizes or precisions sweeps them. The exit status is 1 if a row is wrong, failed or timed out, or if
    nothing could be measured.
    """
    return measure(given_flags(values), None if config is None else load_config(config), partition, resume)


def measure(flags: Options, loaded: Config | None, partition: str | None, resume: bool = False) -> int:
    """Measures with a progress bar, shows the results and returns the exit status."""
    from fastrnn_bench.measure.manager.runner import execute
    from fastrnn_bench.measure.manager.session import new_run, resumed_run
    from fastrnn_bench.measure.planning.plan import SMALL_PRESET_NOTICE
    from fastrnn_bench.measure.slurm.session import is_slurm_run, open_slurm_run

    if partition is not None or (resume and is_slurm_run(flags, loaded)):
        with open_slurm_run(flags, loaded, partition, resume, command_line()) as run:
            with _resume_hint_on_interruption(run.folder.path):
                run.execute(ProgressBar, notify=say)
            return _report(run.folder.path)

    with resumed_run(flags, loaded) if resume else new_run(flags, loaded, command_line()) as (plan, folder):
        if plan.uses_small_preset:
            click.echo(SMALL_PRESET_NOTICE, err=True)
        with _resume_hint_on_interruption(folder.path):
            execute(plan, folder, ProgressBar)
        return _report(folder.path)


@contextmanager
def _resume_hint_on_interruption(path: Path) -> Iterator[None]:
    try:
        yield
    except (KeyboardInterrupt, OSError):
        click.echo(f"To finish this run: bench run --resume --out {shlex.quote(str(path))}", err=True)
        raise


def _report(path: Path) -> int:
    from fastrnn_bench.report.plots import save_plots
    from fastrnn_bench.results.load import load_results

    results = load_results(path)
    print_tables(results)
    plots = save_plots(results, path)
    click.echo(f"\nWrote {len(results)} rows and {len(plots)} plot{'s' * (len(plots) != 1)} to {path}")
    if not (results["status"] == "ok").any():
        click.echo("Error: nothing could be measured", err=True)
        return 1
    return int(results["status"].isin(FAULTS).any())
