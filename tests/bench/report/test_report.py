"""The table and the plots, from made-up GPU results."""

import io
import itertools
import warnings
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest
from matplotlib.colors import to_rgba
from matplotlib.figure import Figure
from rich.console import Console, Group

import fastrnn_bench as fb
from fastrnn_bench.report.figures.colours import assign_colours
from fastrnn_bench.report.plots import save_plots
from fastrnn_bench.report.table import render
from fastrnn_bench.results.stats import Outcome
from tests.bench.helpers import timed
from tests.bench.results.helpers import row, write_run
from tests.bench.results.regression.nights import timed_row, write_night

ODD_NAME = "$\\x[red]$"


def results(hidden_sizes=(512,)):
    outcomes = []
    for size in hidden_sizes:
        for launch, slowness in (("eager", 2), ("graph", 1)):
            case = {"launch": launch, "hidden_size": size}
            scale = slowness * size / 512
            outcomes += [
                (row("cudnn", **case), timed(3 * scale)),
                (row("triton", **case), timed(0.75 * scale, backend="triton-persistent")),
                (row("triton", **case), timed(1.25 * scale, backend="triton-persistent")),
                (row("jit_simple", **case, baseline="", caveat="keeps no sequence"), timed(0.5 * scale)),
                (row(ODD_NAME, **case), timed(6 * scale)),
                (
                    row("cheat", **case),
                    timed(0.1) if launch == "graph" else Outcome(status="wrong", message="[/b] off"),
                ),
            ]
    return fb.load_results(write_run("run", outcomes))


@pytest.fixture
def saved(monkeypatch):
    """The figures that get saved, by file name."""
    figures, save = {}, Figure.savefig

    def keep(figure, path, **options):
        figures[path.name] = figure
        save(figure, path, dpi=20)

    monkeypatch.setattr(Figure, "savefig", keep)
    return figures


def test_the_table_ranks_only_right_models_that_do_all_the_work_within_80_columns():
    lines = printed(results())
    first = lines.index("1 triton triton-persistent 2.00 ±25% 3.00 1.00 ±25% 3.00 3.0e-04 150")
    assert lines[first + 1 :] == [
        "2 cudnn cudnn 6.00 ~5% 1.00 3.00 ~5% 1.00 3.0e-04 150",
        f"3 {ODD_NAME} cudnn 12.0 ~5% 0.50 6.00 ~5% 0.50 3.0e-04 150",
        "jit_simple* cudnn 1.00 ~5% 0.500 ~5% 3.0e-04 150",
        "cheat cudnn wrong 0.100 ~5% 3.0e-04 150",
        "* jit_simple does less work: it keeps no sequence",
        "cheat (wrong in 1 of 2 rows): [/b] off",
    ]


def test_the_table_gives_each_reason_why_a_model_is_skipped():
    reasons = {"eager": "it does not compile", "graph": "it cannot be captured"}
    outcomes = [
        (row("rival", launch=launch), Outcome(status="skipped", message=why)) for launch, why in reasons.items()
    ]
    *_, first, second = render(fb.load_results(write_run("run", outcomes)))
    assert [first.plain, second.plain] == [f"rival (skipped in 1 of 2 rows): {why}" for why in reasons.values()]


def test_bars_are_ranked_and_carry_spread_speedup_and_setting(saved):
    save_plots(results(), Path())
    figure = saved["lstm-train.png"]
    graph = figure.axes[1]
    assert [label.get_text() for label in graph.get_yticklabels()] == [
        "triton  1",
        "cudnn  2",
        f"{ODD_NAME}  3",
        "jit_simple*",
    ]
    assert [bar.get_width() for bar in graph.patches] == [1, 3, 6, 0.5]
    assert list(graph.collections[0].get_segments()[0][:, 0]) == [0.75, 1.25]
    assert [bar.get_width() for bar in figure.axes[2].patches] == [150.5] * 4
    assert graph.texts[0].get_text() == "1.00  (3.00×)"
    assert "Test GPU" in figure.get_suptitle() and "T 100, B 64, I 512, H 512, L 1, tf32" in figure.get_suptitle()
    assert "cheat (wrong)" in figure.get_supxlabel()
    assert "Run run, 1 to 2 rounds, torch 2.11.0, Triton 3.6.0" in figure.get_supxlabel()


def test_a_sweep_gets_lines_in_the_colours_of_its_bars(saved):
    save_plots(results([512, 256]), Path())
    assert len(saved) == 3
    lines = saved["lstm-train-by-hidden_size-T100-B64-I512-L1-tf32.png"].axes[1].lines
    bars = saved["lstm-train-T100-B64-I512-H256-L1-tf32.png"].axes[1].patches
    assert lines[0].get_xydata().tolist() == [[256, 1.5], [512, 3]]
    by_line = {line.get_ydata()[0]: to_rgba(line.get_color()) for line in lines}
    assert by_line == {bar.get_width(): bar.get_facecolor() for bar in bars}
    assert len(set(by_line.values())) == 4


def printed(frame):
    console = Console(file=io.StringIO(), width=80)
    console.print(Group(*render(frame)))
    return [" ".join(line.split()) for line in console.file.getvalue().splitlines()]


def unchecked(time_ms):
    return replace(timed(time_ms, backend="torch"), rel_error=None)


@pytest.mark.parametrize("is_older_run", [False, True])
def test_an_unchecked_model_is_timed_and_not_ranked(saved, is_older_run):
    frame = fb.load_results(write_run("run", [(row("cudnn"), timed(2.0)), (row("other"), unchecked(1.0))]))
    assert list(frame["speedup"].isna()) == [False, True]
    if is_older_run:
        frame["speedup"] = [1, 2]
    assert printed(frame)[-2:] == ["1 cudnn cudnn 2.00 ~5% 1.00 3.0e-04 150", "other torch 1.00 ~5% unchecked 150"]
    assert printed(frame[1:])[-1] == "other torch 1.00 ~5% unchecked 150"
    save_plots(frame, Path())
    figure = saved["lstm-train.png"]
    assert [text.get_text() for text in figure.axes[0].texts] == [
        "2.00  (1.00×)",
        "against cudnn",
        "1.00",
        "not ranked",
    ]
    assert "Unchecked: other" in figure.get_supxlabel()


def test_models_are_ranked_if_their_baseline_is_unchecked_too():
    nets = [(row(name, group="cnn", baseline="resnet18"), unchecked(ms)) for name, ms in [("resnet18", 2), ("jit", 1)]]
    assert printed(fb.load_results(write_run("run", nets)))[-2] == "1 jit torch 1.00 ~5% 2.00 unchecked 150"


def test_plots_keep_two_baselines_apart_and_a_sweep_shows_memory(saved):
    times = {("cudnn", "cudnn"): 4, ("triton", "cudnn"): 1, ("jit_zoneout", "jit_zoneout"): 2}
    outcomes = [
        (row(model, baseline=baseline, batch=batch), timed(ms))
        for (model, baseline), ms in times.items()
        for batch in (8, 16)
    ]
    save_plots(fb.load_results(write_run("run", outcomes)), Path())
    bars = saved["lstm-train-T100-B8-I512-H512-L1-tf32.png"].axes[0]
    assert [(round(bar.get_center()[1]), bar.get_width()) for bar in bars.patches] == [(1, 1), (2, 4), (4, 2)]

    first, second = saved["lstm-train-by-batch-T100-I512-H512-L1-tf32.png"].subfigs
    assert [part.get_suptitle() for part in (first, second)] == ["against cudnn", "against jit_zoneout"]
    assert {axes.get_ylabel(): list(axes.lines[0].get_ydata()) for axes in second.axes if len(axes.lines) == 1} == {
        "time (ms)": [2, 2],
        "peak memory (MiB)": [150.5, 150.5],
    }


def test_an_implementation_has_one_colour_in_every_group():
    models = ["triton", "gru_triton_layernorm", "jit", "resnet18_jit", "vl_jit", "my_jit"]
    colours = assign_colours(pd.DataFrame({"model": [*models, "gru_d_triton"], "group": ["lstm"] * 6 + ["gru_d"]}))
    assert colours["gru_d_triton"] == colours["triton"]
    assert colours["gru_triton_layernorm"] == colours["triton"] != colours["jit"] == colours["vl_jit"]
    assert colours["resnet18_jit"] == colours["jit"] != colours["my_jit"]


@pytest.mark.parametrize(
    ("rounds", "ranks"),
    [
        ([(1.0, 1.01), (1.02, 1.03), (2.0, 2.0)], ["1", "2", "3"]),
        ([(1.0, 1.2), (1.1, 1.3), (2.0, 2.0)], ["1=", "1=", "3"]),
        ([(1.0, 1.2), (1.1, 1.5), (1.4, 1.6)], ["1=", "1=", "1="]),
        ([(1.0, 1.0), (2.0, 2.0), (0.9, 9.0)], ["1=", "1=", "1="]),
        ([(1.0,), (2.0,), (2.1,)], ["1", "2=", "2="]),
    ],
)
def test_rows_that_cannot_be_told_apart_share_a_rank(rounds, ranks):
    outcomes = [(row(model), timed(ms)) for model, times in zip("abc", rounds, strict=True) for ms in times]
    frame = fb.load_results(write_run("run", outcomes))
    assert [line.split()[0] for line in printed(frame)[-3:]] == ranks
    assert [label.get_text().split()[1] for label in fb.plot(frame).axes[0].get_yticklabels()] == ranks


@pytest.mark.parametrize("source", ["named cases", "a run for each"])
@pytest.mark.parametrize(("other", "sizes"), [("input_size", (64, 128, 256)), ("batch", (64, 8, 1))])
def test_sizes_that_move_together_get_lines(source, other, sizes):
    cases = [
        [
            timed_row(model, H / ratio, speedup=ratio, hidden_size=H, case_name=str(H), rel_error=0.1, **{other: size})
            for model, ratio in [("cudnn", 1), ("triton", 2)]
        ]
        for H, size in zip((100, 200, 400), sizes, strict=True)
    ]
    for night, rows in enumerate([list(itertools.chain(*cases))] if source == "named cases" else cases):
        write_night(f"runs/{night}", night, rows)
    with warnings.catch_warnings(action="error"):  # nothing is left out
        axes = fb.plot(fb.load_results("runs")).axes[0]
    assert [sorted(line.get_ydata()) for line in axes.lines] == [[100, 200, 400], [50, 100, 200]]
    assert f"{sizes[0]}\n100" in [label.get_text() for label in axes.get_xticklabels()]
