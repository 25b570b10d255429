"""`bench profile`."""

import re
from contextlib import closing
from dataclasses import replace
from typing import Any

import click

from fastrnn_bench.cli.flags import selection_flags, timeout_flag
from fastrnn_bench.cli.single_pass import (
    open_single_pass,
    out_flag,
    prepare_folder,
    print_summary,
    row_key,
    show_traceback,
)
from fastrnn_bench.measure.planning.options import Options
from fastrnn_bench.results.trace import summarise


@click.command("profile")
@selection_flags(default_phase="train", default_launch="eager")
@timeout_flag
@out_flag
def profile_command(config: str | None, **values: Any) -> int:
    """Trace one iteration of each model, and show where its time goes.

    The traces open in Perfetto.
    """
    plan, folder = open_single_pass(config, values, Options.of(phase=("train",), launch=("eager",)))
    # The number keeps the names unique across the cases of a sweep, and after special characters are replaced.
    names = {
        task: re.sub(r"[^\w-]", "_", f"{number}-{task.model[:100]}-{task.phase}-{task.launch}") + ".json"
        for number, task in enumerate(plan.tasks, start=1)
    }
    prepare_folder(folder, list(names.values()))

    from rich.console import Console

    from fastrnn_bench.measure.manager.single_pass import profile_plan
    from fastrnn_bench.report.single_pass import Profiled, costliest_kernels, profile_overview

    console, profiles, on_gpu = Console(), [], plan.device.type == "cuda"
    with closing(profile_plan(plan)) as replies:
        for task, reply in replies:
            show_traceback(task, reply)
            outcome, summary = replace(reply.outcome, trace=""), None
            if trace := reply.outcome.trace:
                (folder / names[task]).write_text(trace, encoding="utf-8")
                if (summary := summarise(trace, on_gpu)) is None:
                    cause = "; the driver may not allow profiling" * on_gpu
                    outcome = replace(outcome, status="failed", message=f"its trace holds no work{cause}")
            profiles.append(Profiled(row_key(task), outcome, summary))
            console.print(costliest_kernels(profiles[-1], folder / names[task], on_gpu))
    console.print(profile_overview(profiles, on_gpu))
    return print_summary([profile.outcome.status for profile in profiles], f"the traces to {folder}", "profiled")
