"""Run folders, histories, configs and plugins of a release open and work."""

import csv
import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

import fastrnn_bench as fb

# What a config and a plugin decide about a row, whatever its times are.
PLANNED = [
    *("group", "model", "precision", "launch", "phase", "seq_len", "batch", "input_size", "hidden_size", "layers"),
    *("bidirectional", "variant", "status", "rounds", "samples", "case_name"),
]


@pytest.fixture(autouse=True)
def copied(release, isolated):
    shutil.copytree(release, ".", dirs_exist_ok=True)


def read_csv(path):
    with Path(path).open(newline="") as file:
        return list(csv.DictReader(file))


def planned(run):
    return sorted([row[name] for name in PLANNED] for row in read_csv(f"{run}/results.csv"))


@pytest.mark.parametrize(("load", "file"), [(fb.load_results, "results.csv"), (fb.load_samples, "samples.csv")])
def test_every_cell_of_a_run_loads(load, file):
    loaded = load("run")
    for row, written in zip(loaded.to_dict("records"), read_csv(f"run/{file}"), strict=True):
        for name, text in written.items():
            value = row[name]
            if isinstance(value, bool | str):
                assert str(value) == text, name
            elif text and name in ("tokens_per_s", "us_per_step", "tflops"):
                # These are computed again from the stored time. It and they were each rounded to six digits.
                assert value == pytest.approx(float(text), rel=2e-5), name
            elif text:
                assert value == (pd.Timestamp(text) if name == "timestamp" else float(text)), name
            else:
                assert pd.isna(value), name


def test_a_run_and_a_history_are_plotted_and_reported(bench):
    assert bench("plot", "history/night5").status == 0 and list(Path("history/night5").glob("*.png"))
    assert bench("report", "history").status == 0
    assert "intended" in Path("report.html").read_text()


def test_a_history_and_its_acceptance_decide_the_gate(bench):
    gate = "gate", "history/night5", "--history", "history", "--threshold", "50%"
    assert bench(*gate).status == 0
    shutil.rmtree("history/accepted")
    failed = bench(*gate)
    assert failed.status == 1 and "slower" in failed.stdout


def test_rules_decide_what_only_warns(bench):
    if not Path("rules.toml").exists():
        pytest.skip("this release had no rules")
    shutil.rmtree("history/accepted")
    warned = bench("gate", "history/night5", "--history", "history", "--rules", "rules.toml")
    assert warned.status == 0 and "PASS, with a warning" in warned.stdout


def test_a_config_and_its_plugin_plan_the_same_run_and_its_recorded_options_resume(bench, in_process):
    assert bench("run", "--config", "config.toml", "--out", "again").status == 0
    assert planned("again") == planned("run")
    for file in ("results.csv", "samples.csv"):  # new columns go at the end
        old, new = (list(read_csv(f"{run}/{file}")[0]) for run in ("run", "again"))
        assert new[: len(old)] == old
    old, new = (json.loads(Path(run, "run.json").read_text()) for run in ("run", "again"))
    assert old.keys() <= new.keys() and old["machine"].keys() <= new["machine"].keys()

    # A run resumes only where it began, so the stored one is moved to this machine, and loses its last row.
    Path("run/run.json").write_text(json.dumps(old | {"machine": new["machine"], "complete": False}))
    Path("run/results.csv").write_text("".join(Path("run/results.csv").read_text().splitlines(keepends=True)[:-1]))
    assert bench("run", "--resume", "--out", "run").status == 0
    assert planned("run") == planned("again")
