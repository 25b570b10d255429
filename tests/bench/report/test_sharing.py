"""Comparing, exporting, plotting and reporting, from made-up results."""

import json
import subprocess
import sys

import pytest

import fastrnn_bench as fb
from tests.bench.helpers import UNINSTALLED, timed
from tests.bench.results.helpers import row, write_run
from tests.bench.results.regression.nights import HOSTILE, describe, rivals, timed_row, write_history, write_night


@pytest.mark.parametrize(
    ("new", "verdict"),
    [
        (timed_row("m", 1.02), "same"),
        (timed_row("m", 1.1), "slower"),
        (timed_row("m", 0.9), "faster"),
        (timed_row("m", 1.1, low_ms=0.95), "noisy"),
        (timed_row("m", 1.0, low_ms=0.8, high_ms=1.3), "noisy"),
        (timed_row("m", 1.06, rounds=1), "noisy"),
        (timed_row("m", 1.5, rounds=1), "slower"),
        (timed_row("m", 1.5, rounds=1, std_ms=None), "noisy"),
        (timed_row("m", 0.0), "unmeasured"),
        (row("m", status="wrong"), "unmeasured"),
    ],
)
def test_a_difference_has_to_be_large_and_outside_the_rounds_ranges(new, verdict):
    old = write_night("old", 0, [timed_row("m", 1.0, low_ms=0.99, high_ms=1.01)])
    assert list(fb.compare(old, fb.load_results(write_night("new", 1, [new])))["verdict"]) == [verdict]


def test_devices_are_compared_only_on_request_and_changes_come_first(bench):
    write_night("old", 0, [*rivals(), timed_row("gone", 2.0)])
    write_night("new", 1, rivals(2.0), device_name="Another GPU")
    refused = bench("compare", "old", "new")
    assert refused.status == 2 and "--across-devices" in refused.stderr
    lines = [" ".join(line.split()) for line in bench("compare", "old", "new", "--across-devices").stdout.splitlines()]
    assert lines[0] == "2 shared rows: 1 same, 1 slower" and "Only in the old run: 1 row of gone." in lines
    assert [line for line in lines if "train eager" in line] == [
        "triton train eager 1.00 2.00 +100.0% 100 100 +0.0% slower",
        "cudnn train eager 3.00 3.00 +0.0% 100 100 +0.0% same",
    ]
    assert "in common" in bench("compare", "old", write_night("other", 2, rivals(), batch=1)).stderr
    assert "holds 3 runs" in bench("compare", ".", "new").stderr


def test_a_comparison_names_whatever_differs_between_the_runs(bench):
    describe(write_night("old", 0, rivals(backend="triton-hopper")), 0, machine={"driver_version": "580", "cpu": "x"})
    new = write_night("new", 1, rivals(backend="cudnn"), triton_version="3.9.0", rounds=1)
    describe(new, 1, machine={"driver_version": "590", "cpu": "x"}, options={"plugin": ["a/b.py"]} | {"case": [{}]})
    lines = [" ".join(line.split()) for line in bench("compare", "old", "new").stdout.splitlines()]
    first = lines.index("What differs between the runs") + 3
    assert lines[first : lines.index("", first)] == [
        "driver version 580 590",
        "triton version 3.6.0 3.9.0",
        "rounds 3 1",
        "plugins none b.py",
        "backend of triton, in 1 of the rows triton-hopper cudnn",
    ]


def test_a_faster_row_that_takes_more_memory_says_both_and_comes_first(bench, monkeypatch):
    monkeypatch.setenv("COLUMNS", "100")
    write_night("old", 0, [timed_row(name, 1.0) for name in "abcd"])
    figures = {"a": (1.1, 100.0), "b": (0.5, 150.0), "c": (1.0, 50.0), "d": (1.0, 103.0)}
    write_night("new", 1, [timed_row(name, ms, peak_mem_mb=mb) for name, (ms, mb) in figures.items()])
    assert list(fb.compare("old", "new")["memory_verdict"]) == ["same", "more memory", "less memory", "same"]
    printed = bench("compare", "old", "new", "--memory-threshold", "2%").stdout
    assert [" ".join(line.split()) for line in printed.splitlines() if "train eager" in " ".join(line.split())] == [
        "b train eager 1.00 0.500 -50.0% 100 150 +50.0% faster, more memory",
        "a train eager 1.00 1.10 +10.0% 100 100 +0.0% slower",
        "d train eager 1.00 1.00 +0.0% 100 103 +3.0% more memory",
        "c train eager 1.00 1.00 +0.0% 100 50.0 -50.0% less memory",
    ]


def test_exports_hold_every_time_under_its_own_name_in_the_readers_units(bench):
    rows = [timed_row("m", 1.5, low_ms=1.25, high_ms=2.0), timed_row("m", 3.0, batch=1), row("a|b", status="failed")]
    write_night("run", 0, rows)
    name = "Test GPU/m/T 100, B 64, I 512, H 512, L 1, tf32/eager/train"

    action = bench("export", "run", "--format", "github-action-benchmark")
    first, second = json.loads(action.stdout)
    assert [first[key] for key in ("name", "unit", "value", "range")] == [name, "ms", 1.5, "± 0.375"]
    assert second["name"] != name and "a|b" in action.stderr
    metrics = json.loads(bench("export", "run", "--format", "bencher").stdout)
    assert metrics[name] == {"latency": {"value": 1.5e6, "lower_value": 1.25e6, "upper_value": 2e6}}
    version_1 = json.loads(bench("export", "run", "--format", "bencher-v1").stdout)
    assert version_1 == {key: [{"parameters": {}, "measures": measures}] for key, measures in metrics.items()}
    assert r"| a\|b |  | train | eager |  |  |  |  | failed |" in bench("export", "run", "--format", "markdown").stdout

    assert "Did you mean 'bencher'?" in bench("export", "run", "--format", "benchr").stderr
    assert bench("export", write_night("none", 0, rows[2:]), "--format", "bencher").status == 1


def test_samples_load_with_their_rounds_also_from_a_killed_run():
    run = write_run("runs/a", [(row("m"), timed(1, 2)), (row("m"), timed(3))])
    expected = [["m", 1, 1.0], ["m", 1, 2.0], ["m", 2, 3.0]]
    assert fb.load_samples("runs")[["model", "round", "time_ms"]].to_numpy().tolist() == expected

    with (run / "samples.csv").open("a") as samples:
        samples.write("run,m,10")
    with pytest.raises(ValueError, match="cut off"):
        fb.load_samples(run)
    (run / "run.json").write_text((run / "run.json").read_text().replace("true", "false"))
    with pytest.warns(UserWarning, match="incomplete"):
        assert len(fb.load_samples(run)) == 3


def test_a_run_without_its_samples_is_loaded_plotted_and_reported(bench):
    write_run("runs/light", [(row("cudnn"), timed(3.0))]).joinpath("samples.csv").unlink()
    write_run("runs/whole", [(row("triton", run_id="whole", batch=1), timed(1.0))])
    assert list(fb.load_results("runs")["median_ms"]) == [3, 1]
    assert list(fb.load_samples("runs")["model"]) == ["triton"]
    assert bench("plot", "runs/light").status == bench("report", "runs").status == 0
    with pytest.raises(ValueError, match=r"no samples\.csv in or under runs/light"):
        fb.load_samples("runs/light")


def test_plot_draws_the_newest_run_and_says_what_it_leaves_out():
    write_history([1.0, 2.0])
    assert [bar.get_width() for bar in fb.plot(fb.load_results("history")).axes[0].patches] == [2, 3]

    sweep = [timed_row(HOSTILE, size / 100, hidden_size=size) for size in (100, 200)]
    results = fb.load_results(write_night("run", 0, [*sweep, timed_row(HOSTILE, 1.0, precision="bf16")]))
    with pytest.warns(UserWarning, match="1 more row"):
        assert fb.plot(results).axes[0].lines[0].get_xydata().tolist() == [[100, 1], [200, 2]]
    assert fb.plot(results[2:])._repr_png_().startswith(b"\x89PNG")
    with pytest.raises(ValueError, match="no times"):
        fb.plot(results[:0])


def test_reading_results_never_imports_torch():
    write_history([1.0, 1.0], peak_mem_mb=150.5)
    write_run("run", [(row("cudnn"), timed(3.0)), (row("triton"), timed(1.0))])
    program = """
import sys
import fastrnn_bench as fb
from fastrnn_bench.cli.main import bench
fb.load_samples("run"), fb.compare("history/0", "run"), fb.plot(fb.load_results("run"))
commands = "gate run --history history --confirm", "report history", "export run --format bencher"
for command in *commands, "show run --baseline triton":
    assert not bench.main(command.split(), standalone_mode=False)
sys.exit("torch" in sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", program], env=UNINSTALLED, check=False).returncode == 0
