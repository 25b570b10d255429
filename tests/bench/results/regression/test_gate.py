"""`bench gate`, on made-up nights, and on real runs for --confirm."""

import shutil
from pathlib import Path

import pandas as pd
import pytest

import fastrnn_bench as fb
from fastrnn_bench.results.regression.causes import likely_causes
from fastrnn_bench.results.regression.gate import confirm, judge
from fastrnn_bench.results.regression.history import read_history
from fastrnn_bench.results.regression.policy import Policy
from tests.bench.helpers import TINY, timed
from tests.bench.results.helpers import row, write_run
from tests.bench.results.regression.nights import HOSTILE, describe, rivals, timed_row, write_history, write_night

STEADY = [1.0, 1.01, 0.99, 1.0, 1.005, 0.995] * 2
NOISY = [1.0, 1.15, 0.9, 1.1, 0.88, 1.0] * 2


@pytest.fixture
def gate(bench):
    def run(rows, *args, night=500, **changes):
        return bench("gate", write_night("new", night, rows, **changes), "--history", "history", *args)

    return run


@pytest.mark.parametrize(
    ("history", "tonight", "status"),
    [
        pytest.param(STEADY, 1.04, 0, id="under-the-threshold"),
        pytest.param([1.0] * 8, 1.05, 0, id="on-the-threshold"),
        pytest.param(STEADY, 1.06, 1, id="over-the-threshold"),
        pytest.param(STEADY, 0.5, 0, id="faster"),
        pytest.param(NOISY, 1.12, 0, id="within-its-noise"),
        pytest.param(NOISY, 1.6, 1, id="beyond-its-noise"),
        pytest.param([*STEADY, 0.5], 1.0, 0, id="after-a-fast-outlier"),
        pytest.param([*STEADY, 2.0], 1.1, 1, id="after-a-slow-outlier"),
        pytest.param([2.0] * 40 + [1.0] * 4, 1.1, 1, id="after-a-slower-era"),
        pytest.param(STEADY + [1.1] * 80, 1.1, 1, id="lasting"),
        pytest.param([1.003**night for night in range(30)], 1.003**30, 1, id="creeping"),
        pytest.param([1.0], 1.03, 0, id="one-night"),
        pytest.param([1.0], 1.1, 1, id="one-night-and-a-step"),
        pytest.param([1.0, 1.3], 1.9, 1, id="two-nights-that-disagree"),
        pytest.param([1.3, 1.0], 1.6, 1, id="a-slow-first-night"),
        pytest.param([1.0, 1.3, 1.0], 1.1, 1, id="three-nights-and-a-slow-outlier"),
        pytest.param([1.0, 0.7, 1.0], 1.0, 0, id="three-nights-and-a-fast-outlier"),
        pytest.param([1.0, 1.0, 1.1, 1.1, 1.1], 1.1, 1, id="lasting-since-the-third-night"),
        pytest.param([1.0] + [2.0] * 40, 2.0, 1, id="lasting-since-the-second-night"),
        pytest.param(STEADY + [1.5, 1.0] * 40, 1.5, 1, id="on-every-other-night"),
        pytest.param(STEADY + [0.93] * 3 + STEADY, 1.0, 0, id="after-three-lucky-nights"),
    ],
)
def test_a_regression_is_over_the_threshold_and_beyond_the_noise(gate, history, tonight, status):
    write_history(history)
    finished = gate(rivals(tonight))
    assert finished.status == status
    assert finished.stdout.startswith("FAIL: 1 of 2 series got worse (triton)" if status else "PASS")


def test_a_young_series_is_as_noisy_as_its_rounds(gate):
    for night in range(2):
        write_night(f"history/{night}", night, rivals(low_ms=0.9))
    assert [gate(rivals(ms)).status for ms in (1.15, 1.5)] == [0, 1]


@pytest.mark.parametrize(
    ("threshold", "status"), [("20%", 0), ("20", 0), ("0.2", 0), ("0.2%", 1), ("-1", 2), ("nan", 2)]
)
def test_the_threshold_is_a_percentage_or_a_fraction(gate, threshold, status):
    write_history(STEADY)
    assert gate(rivals(1.1), "--threshold", threshold).status == status


@pytest.mark.parametrize(
    ("rows", "words"),
    [
        (rivals(peak_mem_mb=120.0), "1 more memory"),
        *((rivals(peak_mem_mb=mb), "ok, but its peak memory is") for mb in (None, float("inf"), -1.0)),
        (rivals()[:1], "vanished"),
        *((rivals(None, status=status, message="why"), f"{status}: why") for status in ("skipped", "oom", "wrong")),
        *((rivals(ms), "ok, but its time is") for ms in (None, float("nan"), float("inf"), 0.0, -1.0)),
        ([*rivals(), timed_row("mine", None, status="failed")], "mine: failed"),
    ],
)
def test_what_else_fails_goes_on_failing(gate, rows, words):
    write_history(STEADY)
    for night in range(100, 120):
        write_night(f"history/broken{night}", night, rows)
    finished = gate(rows)
    assert finished.status == 1 and words in finished.stdout


def lines_of(finished):
    return [" ".join(line.split()) for line in finished.stdout.splitlines() if "train" in line and "bench" not in line]


@pytest.mark.parametrize(
    ("ms", "mb", "status", "expected"),
    [
        (0.75, 120.0, 1, ["more memory triton train eager 120 100 105 +20.0%", "faster triton train eager 0.750"]),
        (1.5, 120.0, 1, ["slower triton train eager 1.50", "more memory triton train eager 120"]),
        (1.0, 50.0, 0, ["less memory triton train eager 50.0 100 105 -50.0%"]),
    ],
)
def test_memory_has_its_own_verdict_in_its_own_unit(gate, ms, mb, status, expected):
    write_history(STEADY)
    finished = gate(rivals(ms, peak_mem_mb=mb))
    assert finished.status == status and "MiB" in finished.stdout
    assert all(line.startswith(start) for line, start in zip(lines_of(finished), expected, strict=True))


@pytest.mark.parametrize(
    ("ms", "mb", "flags", "rule", "status"),
    [
        (1.0, 103.0, [], "", 0),
        (1.0, 103.0, ["--memory-threshold", "2%"], "", 1),
        (1.0, 100.9, ["--memory-threshold", "0"], "", 0),
        (1.0, 120.0, ["--memory-threshold", "25%"], "", 0),
        (1.2, 100.0, ["--memory-threshold", "25%"], "", 1),
        (1.0, 120.0, ["--threshold", "25%"], "", 0),
        (1.0, 120.0, [], 'threshold = "25%"', 0),
        (1.0, 120.0, ["--memory-threshold", "5%"], 'threshold = "25%"', 1),
        (1.0, 120.0, ["--memory-threshold", "5%"], 'memory_threshold = "25%"', 0),
    ],
)
def test_memory_has_its_own_threshold_or_else_that_of_time(gate, ms, mb, flags, rule, status):
    write_history(STEADY[:3])
    Path("rules.toml").write_text(f'[[rule]]\nmatch = "triton"\nwarn_only = false\n{rule}')
    assert gate(rivals(ms, peak_mem_mb=mb), *flags, "--rules", "rules.toml").status == status


def test_more_memory_since_the_second_night_goes_on_failing(gate):
    write_history([1.0])
    write_history([1.0] * 40, first=1, peak_mem_mb=400.0)
    assert "2 more memory" in gate(rivals(), peak_mem_mb=400.0).stdout


@pytest.mark.parametrize(("commit", "status"), [("same", 0), ("faster", 1)])
def test_a_fast_fortnight_sets_the_level_only_if_the_code_changed(gate, commit, status):
    write_history(STEADY, commit="same")
    write_history([0.93] * 14, first=20, commit=commit)
    write_history([1.0] * 60, first=40, commit="same")
    assert gate(rivals(), commit="same").status == status


@pytest.mark.parametrize(
    ("changes", "driver", "slowed", "words"),
    [
        ({}, "580", 20, "put down to the machine"),
        ({}, "580", 10, "FAIL: 10 of 20"),
        ({"commit": "bbb"}, "580", 20, "the commits aaa..bbb"),
        ({"torch_version": "2.12.0"}, "580", 20, "torch went from 2.11.0 to 2.12.0"),
        ({}, "590", 20, "the driver went from 580 to 590"),
    ],
)
def test_a_shift_of_everything_is_excused_only_if_nothing_else_changed(bench, changes, driver, slowed, words):
    def write(path, night, slowed, driver, **changes):
        rows = [timed_row(f"model{number}", 1.1 if number < slowed else 1.0) for number in range(20)]
        write_night(path, night, rows, **{"commit": "aaa"} | changes)
        describe(path, night, machine={"driver_version": driver})

    for night in range(8):
        write(f"history/{night}", night, 0, "580")
    write("new", 9, slowed, driver, **changes)
    finished = bench("gate", "new", "--history", "history")
    assert words in finished.stdout and finished.status == (words != "put down to the machine")


def test_a_new_series_is_reported_and_one_that_never_ran_is_no_failure(gate):
    write_history(STEADY)
    finished = gate([*rivals(), timed_row("triton", 9.0, variant="fuser=none"), row("big", status="oom")])
    assert finished.status == 0 and "1 new" in finished.stdout and "fuser=none" in finished.stdout


def test_only_a_missing_history_can_be_excused(gate):
    assert gate(rivals()).status == 3
    first = gate(rivals(), "--allow-empty-history")
    assert first.status == 0 and "no history yet" in first.stdout
    assert gate([row("big", status="oom")], "--allow-empty-history").status == 1

    write_history([1.0], device_name="Another GPU")
    other = gate(rivals(), "--allow-empty-history", "--summary", "verdict.md")
    assert other.status == 3 and "only on Another GPU" in Path("verdict.md").read_text()
    write_history([1.0], first=900)
    assert "later than this run" in gate(rivals(), "--allow-empty-history").stdout


def test_only_earlier_runs_on_the_same_device_count_and_each_once(gate):
    write_history(STEADY)
    write_history([0.5] * 9, first=100, device_name="Another GPU")
    write_history([0.5] * 9, first=500)  # the run itself, and later ones
    for copy in range(5):
        write_night(f"history/copy{copy}", 200, rivals(0.5))
    finished = gate(rivals())
    assert finished.status == 0 and "against 13 earlier runs" in finished.stdout


def test_what_cannot_be_read_or_is_unfinished_never_passes(bench, gate):
    Path("history").mkdir()
    shutil.copy(write_night("loose", 0, rivals()) / "results.csv", "history/monday.csv")
    assert "monday.csv but no results.csv" in gate(rivals(), "--allow-empty-history").stderr

    write_history(STEADY)
    assert "two rows" in gate(rivals() * 2).stderr
    description = write_run("unfinished", [(row("cudnn"), timed(3.0))]) / "run.json"
    description.write_text(description.read_text().replace('"complete": true', '"complete": false'))
    assert bench("gate", "unfinished", "--history", "history", "--accept", "anything").status == 3

    Path("history/0/results.csv").write_text("")
    finished = gate(rivals())
    assert (finished.status, finished.stderr) == (2, "Error: history/0/results.csv is empty\n")


def test_the_verdict_names_what_changed_since_the_last_good_night(gate):
    write_history(STEADY, commit="aaa")
    write_history([1.2] * 3, first=20, commit="bbb", torch_version="2.12.0")
    stdout = gate(rivals(1.2), commit="ccc", torch_version="2.12.0").stdout
    assert "triton: torch went from 2.11.0 to 2.12.0" in stdout and "aaa..ccc" in stdout
    assert "machine" not in stdout and "triton went" not in stdout

    both = gate([timed_row("cudnn", 3.6), timed_row("triton", 1.2)])
    assert both.status == 1 and "triton: the machine, as the baseline cudnn slowed alike" in both.stdout


@pytest.mark.parametrize("joins_the_history", [True, False])
def test_an_accepted_change_restarts_its_own_baseline_and_no_other(gate, joins_the_history):
    for night in range(8):
        write_night(f"history/{night}", night, [*rivals(), timed_row("gone", 1.0)])
    changed = [timed_row("cudnn", 3.1), timed_row("triton", 1.5)]
    assert gate(changed, "--accept", " ", night=10).status == 2
    assert gate(changed, "--accept", HOSTILE, night=10).status == 0
    (record,) = Path("history/accepted").iterdir()
    assert pd.read_csv(record)[["model", "reason"]].to_numpy().tolist() == [
        [m, f"'{HOSTILE}"] for m in ("triton", "gone")
    ]
    again = gate(changed, night=10)
    assert again.status == 0 and HOSTILE in again.stdout
    if joins_the_history:
        shutil.copytree("new", "history/10")

    assert gate(rivals(1.5)).status == 0
    assert "(triton)" in gate(rivals(1.7)).stdout
    assert "(cudnn)" in gate([timed_row("cudnn", 3.2), timed_row("triton", 1.5)]).stdout
    assert gate(rivals(1.5), night=9).status == 1
    record.unlink()
    assert gate(rivals(1.5)).status == 1


def test_an_acceptance_excuses_only_the_fault_that_was_accepted(gate):
    write_history(STEADY)
    assert gate(rivals(None, status="timeout"), "--accept", "too slow here", night=100).status == 0
    statuses = [gate(rivals(None, status=status)).status for status in ("timeout", "wrong", "ok")]
    assert statuses == [0, 1, 1]


def test_a_failing_verdict_is_written_as_markdown_and_text_stays_text(gate):
    write_night("history/0", 0, [timed_row(HOSTILE, 1.0)])
    finished = gate([row(HOSTILE, status="failed", message="one\n# two")], "--summary", "out/verdict.md")
    assert finished.status == 1 and HOSTILE in finished.stdout
    lines = Path("out/verdict.md").read_text().splitlines()
    escaped = r"=&lt;script&gt;alert(1)&lt;/script&gt; \$\\x\$ \[red\]\|a,b"
    assert f"| broken | {escaped} | train | eager |  |  |  |  |" in lines
    assert rf"{escaped}: failed: one \# two" in lines


def judged(rows):
    run = write_night("new", 500, rows) / "results.csv"
    return judge("night500", read_history(Path("history"), run), Policy(0.05))


@pytest.mark.parametrize(
    ("repeats", "verdict"),
    [([1.2, 1.2], "slower"), ([1.2, 1.0], "cleared"), ([1.0], "cleared"), ([None, 1.2], "slower")],
)
def test_a_suspect_fails_only_if_no_repeat_clears_it(repeats, verdict):
    write_history(STEADY)
    judgement, left = judged(rivals(1.2)), list(repeats)

    def measure(suspects):
        assert list(suspects["model"]) == ["triton"]
        return fb.load_results(write_night("again", 500, rivals(left.pop(0))[1:]))

    judgement = confirm(judgement, lambda rows: judgement.history.comparisons, measure)[0]
    assert (list(judgement.rows["verdict"]), left) == (["same", verdict], [])


def test_a_baseline_that_a_repeat_clears_does_not_point_to_the_machine():
    write_history(STEADY)
    judgement = judged([timed_row("cudnn", 3.6), timed_row("triton", 1.2)])
    repeats = fb.load_results(write_night("again", 500, rivals(1.2)))
    confirmed = confirm(judgement, lambda rows: judgement.history.comparisons, lambda rows: repeats)[0]
    assert likely_causes(judgement) and not likely_causes(confirmed)


@pytest.mark.slow
def test_confirming_measures_only_the_suspects_in_real_workers(bench, monkeypatch):
    options = "--device", "cpu", "--models", "cudnn,py,aten", "--phase", "forward", "--rounds", 1
    assert bench(*TINY, *options, "--out", "new").status == 0
    run = fb.load_results("new")
    # `py` has really become slower. `aten` has not, but gets a spike.
    earlier = run.assign(run_id="earlier", median_ms=[1e6, 1e-6, 1e6], low_ms=None)
    Path("history").mkdir()
    earlier.to_csv("history/results.csv", index=False)
    run.assign(median_ms=[1, 1, 1e7]).to_csv("new/results.csv", index=False)

    finished = bench("gate", "new", "--history", "history", "--confirm")
    assert finished.status == 1 and "got worse (py)" in finished.stdout and "1 cleared" in finished.stdout
    assert list(fb.load_results("new/confirmations.csv")["model"]) == ["py", "aten", "py"]

    fb.load_results("new").assign(commit="before").to_csv("new/results.csv", index=False)
    monkeypatch.setattr("fastrnn_bench.measure.manager.session.current_commit", lambda: "after")
    assert "its commit is before, not after" in bench("gate", "new", "--history", "history", "--confirm").stderr

    for folder in ("new", "history"):
        fb.load_results(folder).assign(device_name="Elsewhere").to_csv(f"{folder}/results.csv", index=False)
    refused = bench("gate", "new", "--history", "history", "--confirm", "--summary", "verdict.md")
    assert refused.status == 2 and "its device_name is Elsewhere" in refused.stderr
    assert "could not be confirmed" in Path("verdict.md").read_text()
    Path("new/run.json").unlink()
    assert "needs the run folder" in bench("gate", "new", "--history", "history", "--confirm").stderr
