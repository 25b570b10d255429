"""A scoreboard as tables of text."""

import itertools
from collections.abc import Iterator

from fastrnn_bench.report import labels
from fastrnn_bench.report.page import Block, Heading, TextTable
from fastrnn_bench.report.scoreboard import Panel, Scoreboard


def scoreboard_page(board: Scoreboard) -> Iterator[Block]:
    phases = [(phase, phase.panels()) for phase in board.phases()]
    yield Heading(f"\n{board.title}")
    yield board.provenance
    yield from _speedups(*phases[0])
    yield from board.notes()
    yield from (phase.losses() for phase, _ in phases if len(phase.lost))
    texts = ["phase", "launch", *["over"] * any(panel.over for _, panels in phases for panel in panels)]
    yield TextTable(
        "Over all cases, with memory and error relative to the rival's",
        [*texts, "ratios", "geom.\nmean", "worst", "at", "most\nmemory", "most\nerror"],
        [_summary(phase, panel, "over" in texts) for phase, panels in phases for panel in panels],
        range(len(texts), len(texts) + 6),
    )


def _speedups(board: Scoreboard, panels: list[Panel]) -> Iterator[TextTable]:
    """The launch modes stand side by side, unless two rivals do. Then each mode gets a table."""
    places = list(enumerate(board.precisions))
    tables: dict[str, dict[str, list[str]]] = {}
    if panels[0].over:
        for (place, precision), panel in itertools.product(places, panels):
            columns = tables.setdefault(f"{board.phase_title}, {labels.LAUNCH_TITLES[panel.launch]}", {})
            columns["\n".join([precision, *panel.over.split()])] = [texts[place] for texts in panel.texts]
    else:
        for panel, (place, precision) in itertools.product(panels, places):
            columns = tables.setdefault(board.phase_title, {})
            columns[f"{panel.launch}\n{precision}"] = [texts[place] for texts in panel.texts]

    names = {"case": list(board.names().values())} | ({"backend": board.backends()} if board.is_of_steps else {})
    for title, columns in tables.items():
        rows = list(zip(*names.values(), *columns.values(), strict=True))
        yield TextTable(title, [*names, *columns], rows, range(len(names), len(names) + len(columns)))


def _summary(board: Scoreboard, panel: Panel, names_rival: bool) -> list[str]:
    worst = panel.pairs.dropna(subset="speedup").nsmallest(1, "speedup")
    where = "".join(f"{board.names()[pair['line']]} {pair['precision']}" for _, pair in worst.iterrows())
    most = (labels.format_speedup(panel.pairs[column].max()) for column in ("memory_ratio", "error_ratio"))
    texts = [board.rows["phase"].iloc[0], panel.launch, *[panel.over or "baseline"] * names_rival]
    return [*texts, panel.counted, panel.mean, panel.worst, where, *most]
