"""The terminal output of `bench model`."""

from collections.abc import Callable, Iterator

import pandas as pd

from fastrnn_bench.report import labels
from fastrnn_bench.report.page import Block, Heading, TextTable
from fastrnn_bench.results.own_model import PHASE_PREFIXES, of_phase

SMALL_SHARE = 0.2
WEAK_TOLERANCE = 0.5


def model_page(frame: pd.DataFrame, title: str) -> Iterator[Block]:
    yield Heading(title)
    phases = {phase: of_phase(frame, phase) for phase in PHASE_PREFIXES}
    layers = pd.concat(phases.values()).query("calls > 0")
    if not layers.empty:
        yield _sizes(layers)
    for phase, rows in phases.items():
        measured = rows[rows["status"].isin(["ok", "wrong", "unchecked"])]
        if measured.empty:
            yield f"\n{phase.capitalize()} was not measured: {rows['reason'].iloc[-1]}"
            continue
        yield _results(measured, phase)
        yield from _conclusions(measured)
    yield from _reasons(pd.concat([rows.iloc[:-1] for rows in phases.values()]))


def _sizes(layers: pd.DataFrame) -> TextTable:
    """A layer has two lines if it sees other sizes in inference than in training."""
    lines = dict.fromkeys(
        (
            *(row["layer"], row["module"], row["precision"]),
            ", ".join(name for name in ("bidirectional", "packed") if row[name]),
            *(str(row[column]) for column in ("calls", *labels.LETTERS)),
        )
        for _, row in layers.iterrows()
    )
    header = ["layer", "module", "precision", "", "calls", *labels.LETTERS.values()]
    return TextTable("Recurrent layers", header, list(lines), range(4, len(header)))


def _results(rows: pd.DataFrame, phase: str) -> TextTable:
    columns: dict[str, tuple[str, Callable[[float], str]]] = {
        "share": ("share", "{:.0%}".format),
        "before_ms": ("before\nms", labels.format_number),
        "after_ms": ("after\nms", labels.format_number),
        "speedup": ("×", labels.format_speedup),
        "before_peak_mem_mb": ("before\nMiB", labels.format_number),
        "after_peak_mem_mb": ("after\nMiB", labels.format_number),
        "before_error": ("before\nerror", "{:.1e}".format),
        "rel_error": ("after\nerror", "{:.1e}".format),
    }
    columns = {name: column for name, column in columns.items() if rows[name].notna().any()}
    lines = [
        [
            row["layer"],
            row["backend"] if row["module"] else "",
            *(show(row[name]) if pd.notna(row[name]) else "" for name, (_, show) in columns.items()),
            row["status"],
        ]
        for _, row in rows.iterrows()
    ]
    header = ["layer", "backend", *(title for title, _ in columns.values()), "check"]
    title = "Training: forward + backward" if phase == "training" else "Inference"
    return TextTable(title, header, lines, range(2, len(header) - 1))


def _conclusions(rows: pd.DataFrame) -> Iterator[str]:
    total = rows.iloc[-1]
    if total["reason"]:
        yield f"{total['reason'][0].upper()}{total['reason'][1:]}."
    if total["share"] > 0:
        sentence = f"The recurrent layers take about {min(total['share'], 1):.0%} of the time before convert."
        if total["share"] < SMALL_SHARE:
            sentence += f" No kernel could make this model more than {1 / (1 - total['share']):.2f}× as fast."
        yield sentence
    for _, row in rows.iterrows():
        if row["status"] == "wrong":
            yield f"{row['layer']} is wrong: its error is {row['rel_error']:.1e}, and may be {row['tolerance']:.1e}."
        elif row["tolerance"] >= WEAK_TOLERANCE:
            yield f"{row['layer']} is only weakly checked: rounding alone changes its results by about their size."


def _reasons(layers: pd.DataFrame) -> Iterator[str]:
    """Why a layer does not run in the kernels."""
    others = layers[~layers["backend"].str.startswith("triton") & (layers["reason"] != "")]
    if not others.empty:
        yield ""
    for reason, rows in others.groupby("reason", sort=False):
        yield f"{', '.join(rows['layer'].unique())}: {reason}."
