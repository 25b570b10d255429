"""`bench nightly`."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import click

from fastrnn_bench.cli.commit_flags import interruptible
from fastrnn_bench.cli.flags import given_flags
from fastrnn_bench.cli.gate import check_acceptance, gate_command
from fastrnn_bench.cli.progress import say
from fastrnn_bench.cli.report import report_command
from fastrnn_bench.cli.run import measure, run_command
from fastrnn_bench.errors import InputError
from fastrnn_bench.measure.planning.config import combined_options, load_config
from fastrnn_bench.measure.planning.options import Options
from fastrnn_bench.text import write_output

_POLICY = ("threshold", "memory_threshold", "rules")  # the report judges each night as the gate does
_RUN_FLAGS = [flag for flag in run_command.params if flag.name not in ("out", "resume")]
_GATE_FLAGS = [flag for flag in gate_command.params if flag.name in (*_POLICY, "reason", "only")]
_FOLDER = click.Path(path_type=Path, file_okay=False)


@click.command("nightly", params=[*_RUN_FLAGS, *_GATE_FLAGS])
@click.option("--history", metavar="DIR", type=_FOLDER, help="The earlier runs.  [default: history in --out]")
@click.option("--branch", metavar="NAME", help="Fetch the history from this branch of origin, and push it back.")
@click.option(
    "--out", metavar="DIR", type=_FOLDER, default="nightly", show_default=True, help="Gets the summary, report and run."
)
@click.option(
    "--summary",
    metavar="FILE",
    type=click.Path(path_type=Path, dir_okay=False),
    help="Gets the verdict as Markdown.  [default: summary.md in --out]",
)
def nightly_command(
    config: str | None,
    partition: str | None,
    reason: str | None,
    only: tuple[str, ...],
    history: Path | None,
    branch: str | None,
    out: Path,
    summary: Path | None,
    **values: Any,
) -> int:
    """Measure, gate with --confirm, add the run to the history, and write summary.md and report.html.

    The exit status is the gate's, and the first night passes. Every finished run joins the history.
    """
    from fastrnn_bench.measure.manager.session import new_run_id
    from fastrnn_bench.report.page import Heading, publish
    from fastrnn_bench.results.regression.archive import add_to_history
    from fastrnn_bench.results.regression.branch import fetch_history, push_history
    from fastrnn_bench.results.regression.policy import Pattern, read_policy

    history, runs = history or out / "history", out / "runs"
    summary, report = summary or out / "summary.md", out / "report.html"
    policy = {name: values.pop(name) for name in _POLICY}
    invoke = click.get_current_context().invoke

    for stale in report, out / "summary.md":
        stale.unlink(missing_ok=True)
    with interruptible(), _error_summary(summary):
        if runs.resolve().is_relative_to(history.resolve()):
            raise InputError(f"the history {history} must not hold {runs}, where unfinished runs stay too")
        # A mistake in the gate's options must not wait for the measurements.
        check_acceptance(reason, only, history)
        read_policy(**policy)
        for text in only:
            Pattern(text)
        flags, loaded = given_flags(values), None if config is None else load_config(config)
        if branch is not None:
            say(f"Fetching the history from the branch {branch}")
            fetch_history(history, branch)
        if partition is None and _gpu_is_missing(combined_options(loaded, flags).device, history):
            publish([Heading("ERROR: no GPU was found, but the history is of a GPU.")], summary)
            return 3

        run = runs / new_run_id()
        say(f"Measuring into {run}")
        measure(flags | Options.of(out=str(run)), loaded, partition)  # faulty rows are for the gate to judge

        # These run last to first, each even if the gate or another one raises. A failing night joins the history too:
        # the gate does not let it become the norm.
        with ExitStack() as afterwards:
            afterwards.callback(invoke, report_command, runs=(history,), out=report, **policy)
            if branch is not None:
                afterwards.callback(push_history, history, branch)
                afterwards.callback(say, f"Pushing the history to the branch {branch}")
            afterwards.callback(add_to_history, run, history)
            say(f"Judging the run against {history}")
            return invoke(
                gate_command,
                new=run,
                history=history,
                confirm=True,
                allow_empty_history=True,
                summary=summary,
                reason=reason,
                only=only,
                **policy,
            )


@contextmanager
def _error_summary(summary: Path) -> Iterator[None]:
    """Replaces the last night's summary at once, and lets an error lead whatever verdict tonight has reached."""
    from fastrnn_bench.report.page import Heading, markdown

    stopped = markdown([Heading("ERROR: the nightly job stopped before its verdict. See its log.")])
    write_output(summary, stopped)
    try:
        yield
    except (InputError, OSError) as error:
        with suppress(OSError):  # the disk may be full, and the log gets the error anyway
            verdict = summary.read_text(encoding="utf-8").removeprefix(stopped) if summary.is_file() else ""
            write_output(summary, markdown([Heading(f"ERROR: {error}")]) + "\n" + verdict)
        raise


def _gpu_is_missing(device: str | None, history: Path) -> bool:
    """Whether a GPU's job is about to time the CPU. That night would join the history, and the next would pass."""
    import torch

    from fastrnn_bench.results.folder import RESULTS
    from fastrnn_bench.results.load import files_under
    from fastrnn_bench.results.regression.history import read_runs

    if device == "cpu" or torch.cuda.is_available() or not history.exists():
        return False
    if not (files := list(files_under(history, RESULTS))):
        return False
    earlier = read_runs(files, [])
    devices = (str(description["options"].get("device")) for description in earlier.descriptions.values())
    replayed = (earlier.results["launch"] == "graph") & (earlier.results["status"] == "ok")  # needs no run.json
    return any(name.startswith("cuda") for name in devices) or bool(replayed.any())
