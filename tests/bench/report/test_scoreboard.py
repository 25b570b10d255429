"""The scoreboard, from made-up GPU results."""

from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest

import fastrnn_bench as fb
from fastrnn_bench.report.page import show
from fastrnn_bench.report.plots import save_plots
from fastrnn_bench.report.scoreboard import boards
from fastrnn_bench.report.scoreboard_page import scoreboard_page
from fastrnn_bench.results.stats import Outcome
from tests.bench.helpers import TINY, timed
from tests.bench.results.helpers import row, write_run

WRONG = Outcome(status="wrong", message="off")


def baseline_pair(name, H, precision, ours, theirs=None, **changes):
    case = {"case_name": name, "hidden_size": H, "precision": precision, **changes}
    return [(row("cudnn", **case), theirs or timed(8.0)), (row("triton", **case), ours)]


def fused(time_ms, **changes):
    return replace(timed(time_ms, backend="triton-hopper"), **changes)


def results(*more):
    outcomes = [
        *baseline_pair("narrow", 64, "fp16", fused(1.0, peak_mem_mb=301.0)),
        *baseline_pair("narrow", 64, "bf16", fused(4.0, rel_error=9e-4)),
        *baseline_pair("middle", 512, "fp16", fused(0.01, rel_error=1.0), theirs=WRONG),
        *baseline_pair("middle", 512, "bf16", fused(0.5)),
        *baseline_pair("wide", 2048, "fp16", timed(8.0)),
        *baseline_pair("wide", 2048, "bf16", fused(64.0)),
        *baseline_pair("strict", 512, "fp32", fused(0.001)),
        *more,
    ]
    return fb.load_results(write_run("run", outcomes))


def printed(frame, capsys):
    (board,) = boards(frame)
    show(scoreboard_page(board))
    return [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]


def test_the_mean_counts_fallbacks_and_says_what_is_missing(capsys):
    lines = printed(results(), capsys)
    first = lines.index("narrow 8.00× 2.00×")
    assert lines[first + 1 : first + 3] == ["middle baseline wrong 16.0×", "wide ≈1.00×† 0.12×"]
    assert lines[first + 3].startswith("† Fell back to cudnn")
    assert lines[-1] == "train eager 5 of 6 2.00× 0.12× wide bf16 2.00× 3.00×"  # 8 * 2 * 16 * 1 / 8 is 2 ** 5


def test_a_contender_that_is_wrong_in_one_launch_mode_has_no_ratio_in_the_other(capsys):
    lines = printed(results(*baseline_pair("narrow", 64, "fp16", WRONG, launch="graph")), capsys)
    assert "narrow wrong elsewhere 2.00× wrong" in lines
    assert lines[-2].startswith("train eager 4 of 6 1.41×") and lines[-1] == "train graph 0 of 6"


def test_what_an_interrupted_run_lacks_is_named(capsys):
    frame = results(*baseline_pair("half", 128, "fp16", fused(80.0)))
    frame.loc[frame["case_name"] == "narrow", "speedup"] = None
    lines = printed(frame[(frame["case_name"] != "narrow") | (frame["model"] != "cudnn")], capsys)
    assert "narrow baseline missing baseline missing" in lines and lines[-1].startswith("train eager 3 of 6")
    assert "Left out, for having other precisions, phases or models: strict, half" in lines


def test_a_phase_that_few_cases_have_stays_off_the_board(capsys):
    more = [pair for p in ("fp16", "bf16") for pair in baseline_pair("narrow", 64, p, fused(1.0), phase="step")]
    lines = printed(results(*more), capsys)
    assert "forward + backward" in lines and not any("step" in line for line in lines)


def test_a_later_run_of_one_case_leaves_the_board_whole_and_a_report_has_every_board(bench):
    first = results()
    later = first[first["case_name"].eq("wide") & first["precision"].eq("bf16")]
    later = later.assign(run_id="later", case_name="", timestamp=later["timestamp"] + pd.Timedelta(days=1))
    with pytest.warns(UserWarning, match="4 more rows"):
        assert fb.plot(pd.concat([first, later])).axes[0].get_xlabel().endswith("worst 0.12×\n(5 of 6 ratios)")
    other = [
        baseline_pair(name, H, "tf32", fused(2.0), run_id="other") for name, H in zip("abc", (8, 16, 32), strict=True)
    ]
    write_run("other", [pair for pairs in other for pair in pairs])
    assert bench("report", "run", "other").status == 0
    assert Path("report.html").read_text().count("<h3>Speed-up of triton over cudnn") == 2


def test_lines_of_one_case_are_told_apart(capsys):
    more = [pair for precision in ("fp16", "bf16") for pair in baseline_pair("wide", 4096, precision, fused(2.0))]
    lines = printed(results(*more), capsys)
    assert "wide H 2048 ≈1.00×† 0.12×" in lines and "wide H 4096 4.00× 4.00×" in lines
    assert "wide H 2048 bf16" in lines[-1]


@pytest.mark.parametrize("change", ["unnamed", "two cases", "two models and none of ours"])
def test_other_runs_have_no_scoreboard(change):
    third = [(row("jit", case_name="wide", hidden_size=2048, precision=p), timed(9.0)) for p in ("fp16", "bf16")]
    frame = results(*third)
    assert list(boards(frame))
    if change == "unnamed":
        frame["case_name"] = ""
    elif change == "two cases":
        frame = frame[frame["case_name"] != "wide"]
    else:
        frame["model"] = frame["model"].replace("triton", "aten")
    assert not list(boards(frame))


def with_rivals():
    """Ours takes 1 ms and torch.nn 8."""
    outcomes = []
    for name, H, best, rival in [("a", 8, 4.0, 2.0), ("b", 16, 1.0, 0.25), ("c", 32, 2.0, 3.0), ("d", 64, None, 3.0)]:
        case = {"case_name": name, "hidden_size": H}
        outcomes += baseline_pair(name, H, "tf32", fused(1.0))
        outcomes += [(row("flashrnn_triton", **case), timed(rival)), (row("cheat", **case), WRONG)]
        outcomes += [(row("cudnn_best", **case), timed(best) if best else Outcome(status="skipped"))]
    return fb.load_results(write_run("run", outcomes))


def test_cudnns_best_stands_beside_torch_nn_and_a_rival_that_wins_is_shown(bench):
    frame = with_rivals()
    lines = [" ".join(line.split()) for line in bench("show", "run").stdout.splitlines()]
    first = lines.index("a 8.00× 4.00×")
    assert lines[first + 1 : first + 4] == ["b 8.00× ≈1.00×", "c 8.00× 2.00×", "d 8.00× rival skipped"]
    assert [line for line in lines if "eager flashrnn" in line] == [
        "b tf32 eager flashrnn_triton 0.250 ~5% 1.00 ~5% 0.25×"
    ]
    assert lines[-2].startswith("train eager torch.nn 4 8.00×")
    assert lines[-1].startswith("train eager cuDNN's best 3 of 4 2.00× 1.00× b tf32")
    with pytest.warns(UserWarning, match="4 more rows"):
        assert fb.plot(frame).axes[1].get_xlabel().startswith("geometric mean 2.00×, worst 1.00×")
    assert bench("report", "run").status == 0 and "flashrnn_triton</td>" in Path("report.html").read_text()


def test_cudnns_best_may_be_missing_in_a_launch_mode_or_have_a_namesake(capsys):
    frame = with_rivals()
    graph = frame[frame["model"].isin(["cudnn", "triton"])].assign(launch="graph")
    frame = pd.concat([frame.replace("flashrnn_triton", "my_cudnn_best"), graph], ignore_index=True)
    lines = printed(frame, capsys)
    assert "b 8.00× 0.25×" in lines and lines[-1] == "train graph cuDNN's best 0 of 4"
    with pytest.warns(UserWarning, match="more rows"):
        assert fb.plot(frame).axes[3].get_xlabel().endswith("(0 of 4 ratios)")


def test_a_step_is_held_against_its_fastest_loop_and_shows_its_backend(capsys):
    steps = {"a": (2.0, 4.0, fused(0.5)), "b": (9.0, 4.0, fused(1.0)), "c": (3.0, 1.0, timed(2.0, backend="torch"))}
    outcomes = [
        (row(f"{name}_{way}", group=name, case_name=name, baseline=f"{name}_compile"), outcome)
        for name, (py, compiled, ours) in steps.items()
        for way, outcome in [("py", timed(py)), ("compile", timed(compiled)), ("scan", WRONG), ("triton", ours)]
    ]
    frame = fb.load_results(write_run("run", outcomes))
    assert list(frame["baseline"].unique()) == ["a_py", "b_compile", "c_compile"]
    lines = printed(frame, capsys)
    assert "over the fastest of torch's loops" in lines[1]
    assert {"a triton-hopper 4.00×", "b triton-hopper 4.00×", "c torch 0.50×†"} <= set(lines)
    assert lines[-1].startswith("train eager 3 2.00× 0.50× c tf32")


def test_the_heat_map_replaces_the_bars_and_marks_fallbacks():
    frame = results()
    names = [path.name for path in save_plots(frame, Path())]
    assert names == ["scoreboard-train.png", "lstm-train-T100-B64-I512-H512-L1-fp32.png"]
    with pytest.warns(UserWarning, match="2 more rows"):
        axes = fb.plot(frame).axes[0]
    assert axes.collections[0].get_array().tolist() == [[8, 2], [None, 16], [1, 0.125]]
    assert [patch.get_xy() for patch in axes.patches if patch.get_hatch()] == [(0, 2)]
    assert axes.get_xlabel() == "geometric mean 2.00×, worst 0.12×\n(5 of 6 ratios)"


@pytest.mark.slow
def test_a_real_run_ends_with_its_scoreboard(bench):
    cases = "".join(f'[[case]]\nname = "seed-{n}"\nlayers = {n}\n' for n in (1, 2, 3))
    Path("pairs.toml").write_text(f'models = ["cudnn", "aten"]\nphase = "train"\nrounds = 1\nnloops = 2\n{cases}')
    finished = bench("--config", "pairs.toml", "--device", "cpu", "--out", "run", *TINY)
    assert finished.status == 0
    worst = fb.load_results("run").query("model == 'aten'").sort_values("speedup").iloc[0]
    assert finished.stdout.splitlines()[-3].split()[4:6] == [f"{worst['speedup']:.2f}×", worst["case_name"]]
    assert Path("run/scoreboard-train.png").exists()
