"""Chooses which figures a run gets, and saves or returns them."""

import io
import itertools
import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import matplotlib
import pandas as pd
from matplotlib.figure import Figure

from fastrnn_bench.errors import InputError
from fastrnn_bench.report import labels
from fastrnn_bench.report.figures.charts import ranked_bars, sweep_lines
from fastrnn_bench.report.figures.colours import assign_colours
from fastrnn_bench.report.figures.heat_map import heat_map
from fastrnn_bench.report.noise import with_noise
from fastrnn_bench.report.scoreboard import boards
from fastrnn_bench.report.sweeps import MIN_LINKED_POINTS, Axis, sweeps
from fastrnn_bench.results.load import SERIES

MAX_PLOTS = 60


@dataclass(frozen=True)
class _Choice:
    """A figure that has been chosen, but not drawn yet."""

    name: str
    shown: pd.DataFrame
    main_axis: Axis  # the swept sizes, if it shows a sweep in the phase that does the most work
    drawing: Callable[[], Figure]

    def draw(self) -> Figure:
        with matplotlib.rc_context({"text.parse_math": False}):  # a $ in a name must not start a formula
            figure = self.drawing()
        for text in figure.texts:
            if "$" in text.get_text():
                text.set_wrap(False)  # wrapping ignores parse_math, and would parse the text as a formula
        return figure


def plot(df: pd.DataFrame) -> Figure:
    """The main figure for a frame from `load_results`: a scoreboard's heat map, a sweep's lines, or else ranked bars.

    It shows the phase that does the most work, from the newest run of each case. Filter the frame to see another.
    """
    choice = next(_plots(df), None)
    if choice is None:
        raise InputError("there are no times to plot")
    timed = labels.rankable(newest(df))
    if hidden := len(timed[timed["phase"] == choice.shown["phase"].iloc[0]].index.difference(choice.shown.index)):
        warnings.warn(
            f"one figure cannot hold all these cases: filter the frame to see {hidden} more rows", stacklevel=2
        )
    figure = choice.draw()
    # A notebook shows a figure by itself only after pyplot has been used. This lets it show ours in any case.
    figure._repr_png_ = partial(encode, figure, "png")  # type: ignore[attr-defined]
    return figure


def save_plots(results: pd.DataFrame, folder: Path) -> list[Path]:
    paths = []
    for choice in _limited(_plots(results)):
        paths.append(folder / f"{choice.name}.png")
        choice.draw().savefig(paths[-1], dpi=200)
    return paths


def sweep_figures(runs: Iterable[pd.DataFrame], current: pd.DataFrame) -> Iterator[Figure]:
    """Each run's lines over its swept sizes, in the phase that does the most work, if they show a `current` row."""
    keys = ["run_id", *SERIES]
    lines = (choice for run in runs for choice in _plots(run) if choice.main_axis)
    return (choice.draw() for choice in _limited(one for one in lines if len(one.shown[keys].merge(current[keys]))))


def encode(figure: Figure, file_format: str) -> bytes:
    image = io.BytesIO()
    figure.savefig(image, format=file_format)
    return image.getvalue()


def newest(results: pd.DataFrame) -> pd.DataFrame:
    """For each device, group and case, the rows of the last run that has it."""
    results = results.reset_index(drop=True)
    group = [name for name in labels.COMPARISON_GROUP if name != "run_id"]
    last = results.sort_values("timestamp", kind="stable").groupby(group)["run_id"].transform("last")
    return results[results["run_id"] == last.reindex(results.index)].drop_duplicates(SERIES)


def _limited(choices: Iterator[_Choice]) -> list[_Choice]:
    first = list(itertools.islice(choices, MAX_PLOTS + 1))
    if len(first) > MAX_PLOTS:
        warnings.warn(f"only the first {MAX_PLOTS} plots are drawn", stacklevel=3)
    return first[:MAX_PLOTS]


def _heat_maps(results: pd.DataFrame) -> Iterator[_Choice]:
    found = sorted(boards(results), key=lambda board: board.rows["timestamp"].iloc[0], reverse=True)
    for number, board in enumerate(found, 1):
        for one in board.phases():
            pairs = pd.concat([one.rows, one.best])
            shown = results[results.index.isin([*pairs["row_index"], *pairs["row_index_other"]])]
            name = f"scoreboard{number if number > 1 else ''}-{shown['phase'].iloc[0]}"
            yield _Choice(name, shown, (), partial(heat_map, one))


def _plots(runs: pd.DataFrame) -> Iterator[_Choice]:
    """All the figures, the most important first."""
    runs, results = runs.reset_index(drop=True), newest(runs)
    # A scoreboard shows its whole run, even if a later run has measured one of its cases again.
    heat_maps = list(_heat_maps(runs[runs["run_id"].isin(results["run_id"])].drop_duplicates(["run_id", *SERIES])))
    charts = _lines_and_bars(results, on_boards={index for choice in heat_maps for index in choice.shown.index})
    if heat_maps and (chart := next(charts, None)):
        # Sizes that move together can only be given as named cases, so their sweep also makes a scoreboard.
        has_every_case = set(chart.shown["case_name"]) >= set(heat_maps[0].shown["case_name"])
        yield from [chart, *heat_maps] if len(chart.main_axis) > 1 and has_every_case else [*heat_maps, chart]
    else:
        yield from heat_maps
    yield from charts


def _lines_and_bars(results: pd.DataFrame, on_boards: set[int]) -> Iterator[_Choice]:
    """A sweep gets bars for one phase only, and a scoreboard's cases get none."""
    results, colours = with_noise(results), assign_colours(results)
    timed = labels.rankable(results)
    one_case = len(results.drop_duplicates([name for name in labels.COMPARISON_GROUP if name != "group"])) == 1

    for order, phase in enumerate(reversed(labels.phases_in(timed))):
        rows = results[results["phase"] == phase]
        cases = labels.split(rows, labels.COMPARISON_GROUP) if one_case or order == 0 else ()
        for swept, part in itertools.chain(sweeps(rows), (((), case) for case in cases)):
            shown = part[part.index.isin(timed.index)]
            if shown.empty or (swept and shown[swept[0]].nunique() < 2):
                continue
            if _is_meant_as_sweep(shown, swept) or not on_boards.issuperset(shown.index):
                draw = partial(sweep_lines, shown, swept) if swept else partial(ranked_bars, shown)
                name = _file_name(shown.iloc[0], swept, one_case)
                yield _Choice(name, shown, () if order else swept, partial(draw, _left_out(part, shown), colours))


def _is_meant_as_sweep(rows: pd.DataFrame, swept: Axis) -> bool:
    """Named cases that happen to differ in one size are no sweep, nor are two that differ in several."""
    if len(swept) > 1:
        return rows[swept[0]].nunique() >= MIN_LINKED_POINTS
    return bool(swept) and rows["case_name"].nunique() == 1


def _left_out(rows: pd.DataFrame, shown: pd.DataFrame) -> list[str]:
    missing = rows.drop(shown.index)
    statuses = missing["status"].replace("ok", "wrong")  # in another phase or launch mode
    partly = set(shown["model"])
    names = dict.fromkeys(
        f"{model} ({'where ' * (model in partly)}{status})"
        for model, status in zip(missing["model"], statuses, strict=True)
    )
    return [f"Not shown: {', '.join(names)}"] if names else []


def _file_name(row: pd.Series, swept: Axis, one_case: bool) -> str:
    parts = [row["group"], row["phase"], *(["by", *swept] if swept else [])]
    if not one_case:
        parts += [part.replace(" ", "") for part in labels.case_parts(row, without=swept)]
    return re.sub(r"[^\w-]", "_", "-".join(parts))
