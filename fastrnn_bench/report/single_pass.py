"""The terminal output of `bench verify` and `bench profile`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
from rich.console import Group, RenderableType
from rich.text import Text

from fastrnn_bench.report import labels, wording
from fastrnn_bench.report.table import plain_table, status_style
from fastrnn_bench.results.stats import Outcome
from fastrnn_bench.results.trace import Summary

KERNELS_SHOWN = 6
NAME_WIDTH = 54


class Profiled(NamedTuple):
    row_key: dict[str, Any]
    outcome: Outcome
    summary: Summary | None


def verification(row_key: dict[str, Any], outcome: Outcome) -> RenderableType:
    heading = _heading(row_key, wording.case(pd.Series(row_key)), outcome)
    if not outcome.findings:
        return heading
    table = plain_table(["check", "tensor"], ["rel. error", "tolerance"])
    table.add_column("status", overflow="fold")
    previous = ""
    for finding in outcome.findings:
        numbers = ["" if number is None else f"{number:.1e}" for number in (finding.error, finding.tolerance)]
        status = finding.defect or ("wrong" if not finding.passed else "finite" if finding.error is None else "ok")
        cells = finding.check * (finding.check != previous), finding.tensor, *numbers, status
        table.add_row(*map(Text, cells), style=None if finding.passed else status_style("wrong"))
        previous = finding.check
    return Group(heading, table)


def costliest_kernels(profile: Profiled, trace: Path, on_gpu: bool) -> RenderableType:
    heading = _heading(profile.row_key, _setting(profile.row_key), profile.outcome)
    if profile.summary is None:
        return heading
    table = plain_table(["kernel" if on_gpu else "operator"], ["launches" if on_gpu else "calls", "ms", "share"])
    names = table.columns[0]
    names.max_width, names.no_wrap, names.overflow = NAME_WIDTH, True, "ellipsis"
    total = sum(kernel.ms for kernel in profile.summary.kernels)
    for kernel in profile.summary.kernels[:KERNELS_SHOWN]:
        name = kernel.name.replace("void ", "").replace("at::native::", "").replace("(anonymous namespace)::", "")
        table.add_row(
            Text(name), f"{kernel.launches:,}", labels.format_number(kernel.ms), f"{kernel.ms / (total or 1):.0%}"
        )
    return Group(heading, Text(f"trace: {trace}", style="dim"), table)


def profile_overview(profiles: Sequence[Profiled], on_gpu: bool) -> RenderableType:
    """For each setting, its models side by side, the quickest first."""
    settings: dict[str, list[tuple[Summary, str]]] = {}
    for row_key, _, summary in profiles:
        if summary:
            settings.setdefault(_setting(row_key), []).append((summary, row_key["model"]))
    parts: list[RenderableType] = []
    for setting, models in settings.items():
        work = ("launches", "GPU ms") if on_gpu else ("calls", "busy ms")
        table = plain_table(["model"], [*work, "idle ms", "idle"])
        for summary, model in sorted(models, key=lambda entry: entry[0].busy_ms + entry[0].idle_ms):
            busy, idle = summary.busy_ms, summary.idle_ms
            times = labels.format_number(busy), labels.format_number(idle), f"{idle / ((busy + idle) or 1):.0%}"
            table.add_row(Text(model), f"{summary.launches:,}", *times)
        parts += [Text(f"\nOne iteration: {setting}", style="bold"), table]
    return Group(*parts)


def _setting(row_key: dict[str, Any]) -> str:
    return f"{wording.case(pd.Series(row_key))}, {row_key['phase']}, {row_key['launch']}"


def _heading(row_key: dict[str, Any], setting: str, outcome: Outcome) -> Text:
    backend = f" ({outcome.backend})" if outcome.backend else ""
    heading = Text.assemble("\n", (f"{row_key['model']}{backend}: {setting}", "bold"))
    if outcome.status != "ok":
        heading.append(f"\n{outcome.status}: {outcome.message}", style=status_style(outcome.status))
    elif outcome.message:
        heading.append(f"\n{outcome.message}", style="dim")
    return heading
