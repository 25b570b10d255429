"""The terminal output of a run: for each case a ranking, the other phases, and notes."""

import itertools
from collections.abc import Iterator, Sequence

import pandas as pd
from rich import box
from rich.console import RenderableType
from rich.table import Column, Table
from rich.text import Text

from fastrnn_bench.report import labels, noise
from fastrnn_bench.report.provenance import provenance
from fastrnn_bench.results.schema import FAULTS


def render(results: pd.DataFrame) -> Iterator[RenderableType]:
    yield Text(f"\n{provenance(results)}")
    yield Text(noise.key(results), style="dim")
    for group in labels.split(noise.with_noise(results), labels.COMPARISON_GROUP):
        first = group.iloc[0]
        *others, headline = labels.phases_in(group)
        ranks = _ranks(group, headline)
        yield Text(f"\n{labels.group_title(first)}: {', '.join(labels.case_parts(first))}", style="bold")
        baselines = labels.baselines(group)
        yield Text(f"\n{labels.PHASE_TITLES[headline]}" + (f", and speed-up (×) over {baselines}" if baselines else ""))
        yield _ranking(group, headline, ranks)
        if others and (group["status"] == "ok").any():
            yield Text("\nother phases, in ms")
            yield _other_phases(group, others, list(ranks))
        yield from map(Text, labels.caveats(group))
        yield from _notes(group)


def _ranks(group: pd.DataFrame, phase: str) -> dict[str, str]:
    """Every model's place, in the order to show them. Graph replay decides, if it was measured."""
    timed = labels.rankable(group)
    timed = timed[timed["phase"] == phase]
    ranks: dict[str, str] = {}
    for order, launch in enumerate(reversed(labels.launches_in(timed))):
        rows = labels.fastest_first(timed[timed["launch"] == launch])
        for model, rank in zip(rows["model"], rows["rank"], strict=True):
            ranks.setdefault(model, "" if order else rank)
    return ranks | {model: "" for model in group["model"] if model not in ranks}


def _ranking(group: pd.DataFrame, phase: str, ranks: dict[str, str]) -> Table:
    launches = labels.launches_in(group)
    has_memory = group["peak_mem_mb"].notna().any()
    headers = [header for launch in launches for header in (f"{launch}\nms", "", "×")]
    table = plain_table(["#", "model", "backend"], [*headers, "rel.\nerror", *["peak\nMiB"] * int(has_memory)])
    table.columns[0].no_wrap = True

    rivals = None
    for model, place in ranks.items():
        rows = group[(group["model"] == model) & (group["phase"] == phase)]
        if rows.empty:
            continue
        cells = [Text(place), Text(labels.model_label(rows.iloc[0])), Text(max(rows["backend"]))]
        for launch in launches:
            row = rows[rows["launch"] == launch]
            cells += [*_time(row), Text(labels.format_speedup(row["speedup"].max()).removesuffix("×"))]
        error, memory = rows["rel_error"].max(), rows["peak_mem_mb"].max()
        cells.append(Text("unchecked" if labels.unchecked(rows) else "" if pd.isna(error) else f"{error:.1e}"))
        if has_memory:
            cells.append(Text(labels.format_number(memory)))
        if place and rivals != (rivals := max(rows["rivals"])):  # the models of another baseline begin here
            table.add_section()
        table.add_row(*cells, style="bold" if noise.is_first(place) else None)
    return table


def _other_phases(group: pd.DataFrame, phases: list[str], models: list[str]) -> Table:
    table = plain_table(["launch", "model"], [header for phase in phases for header in (phase, "")])
    for launch, model in itertools.product(labels.launches_in(group), models):
        rows = group[(group["model"] == model) & (group["launch"] == launch)]
        if (rows["status"] == "ok").any():
            cells = (cell for phase in phases for cell in _time(rows[rows["phase"] == phase]))
            table.add_row(Text(launch), Text(labels.model_label(rows.iloc[0])), *cells)
    return table


def _notes(group: pd.DataFrame) -> Iterator[Text]:
    """One line for each model and status that has a message, and each reason to skip. results.csv has all messages."""
    noted = group.assign(reason=group["message"].where(group["status"] == "skipped", ""))
    for rows in labels.split(noted[noted["message"] != ""], ["model", "status", "reason"]):
        row, all_rows = rows.iloc[-1], (group["model"] == rows["model"].iloc[0]).sum()
        share = "" if len(rows) == all_rows else f" in {len(rows)} of {all_rows} rows"
        status = "note" if row["status"] == "ok" else row["status"]
        yield Text(f"{row['model']} ({status}{share}): {row['message']}", style=status_style(row["status"]))


def plain_table(texts: Sequence[str], numbers: Sequence[str]) -> Table:
    """The arguments are the headers of its columns of text, and then of numbers."""
    columns = [Column(header, overflow="fold") for header in texts]
    columns += [Column(header, justify="right", no_wrap=True) for header in numbers]
    return Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=0)


def _time(row: pd.DataFrame) -> tuple[Text, Text]:
    """The time and its spread, for a frame of one row or of none."""
    if row.empty:
        return Text(), Text()
    status, median, spread = row[["status", "median_ms", "spread"]].iloc[0]
    time = Text(labels.format_number(median)) if status == "ok" else Text(status, style=status_style(status))
    return time, Text(spread, style="dim")


def status_style(status: str) -> str:
    return "red" if status in FAULTS else "dim" if status == "skipped" else "yellow"
