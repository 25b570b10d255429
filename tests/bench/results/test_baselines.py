"""`--baseline`, of a run and of `bench show`."""

from pathlib import Path

import pytest

import fastrnn_bench as fb
from fastrnn_bench.results.folder import RunFolder
from fastrnn_bench.results.schema import key_of
from tests.bench.helpers import TINY, timed
from tests.bench.results.helpers import folder_for, row, write_run


def test_a_run_stores_its_chosen_baseline_and_shows_it_again(bench, in_process):
    options = *TINY, "--device", "cpu", "--phase", "forward", "--rounds", 1, "--nloops", 2, "--out", "run"
    refused = bench("--models", "cudnn,py", "--baseline", "pyy", *options)
    assert refused.status == 2 and "Did you mean 'py'?" in refused.stderr and not Path("run").exists()

    measured = bench("--models", "cudnn,py,gru_cudnn", "--baseline", "py", *options)
    rows = fb.load_results("run").set_index("model")
    assert list(rows["baseline"]) == ["py", "py", "gru_cudnn"]
    expected = rows.loc["py", "median_ms"] / rows.loc["cudnn", "median_ms"]
    assert list(rows["speedup"]) == pytest.approx([expected, 1, 1], rel=1e-4)
    shown = bench("show", "run").stdout
    assert "over py" in shown and measured.stdout.startswith(shown)


@pytest.mark.parametrize(
    ("baseline", "status", "words"),
    [
        ("jit", 0, "1 triton cudnn 1.00 ~5% 8.00"),
        ("triton", 0, "2 cudnn cudnn 2.00 ~5% 0.50"),
        ("jti", 2, "Did you mean 'jit'?"),
        ("less", 2, "does less work"),
        ("jit,cudnn", 2, "only one of them"),
    ],
)
def test_a_saved_run_is_shown_over_another_baseline_and_stays_as_it_is(bench, baseline, status, words):
    outcomes = [(row(model), timed(ms)) for model, ms in [("cudnn", 2.0), ("triton", 1.0), ("jit", 8.0)]]
    saved = write_run("run", [*outcomes, (row("less", baseline="", caveat="skips"), timed(1.0))]) / "results.csv"
    before = saved.read_text()
    finished = bench("show", "run", "--baseline", baseline)
    assert finished.status == status and words in " ".join((finished.stdout + finished.stderr).split())
    assert saved.read_text() == before


@pytest.mark.parametrize(("chosen", "expected"), [([], "s_scan"), (["s_compile"], "s_compile"), (["s_py"], "s_py")])
def test_the_fastest_loop_is_found_across_a_resume_unless_one_was_chosen(chosen, expected):
    planned = [row(f"s_{way}", group="s", baseline="s_compile") for way in ("compile", "py", "scan")]
    description = folder_for("run", planned).description | {"options": {"case": [{"name": "", "baseline": chosen}]}}
    for number, (blank, ms) in enumerate(zip(planned, (3.0, 2.0, 1.0), strict=True)):
        folder = RunFolder(Path("run"), description, planned)
        folder.reopen() if number else folder.create()
        folder.record(key_of(blank), timed(ms))
    folder.finish()
    assert set(fb.load_results("run")["baseline"]) == {expected}
