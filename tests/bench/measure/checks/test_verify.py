"""`bench verify`."""

from pathlib import Path

import pandas as pd
import pytest
import torch

import fastrnn_kernels as fk
from fastrnn_bench.measure.manager.process import Worker
from fastrnn_bench.measure.worker.jobs import JobRunner
from tests.bench.helpers import FAULTY, TINY, task


def verify(model, **changes):
    """Verifies in this process, where a fused module runs in plain torch."""
    return JobRunner(torch.device("cpu")).verify(task(model, **changes))


def failed_checks(outcome):
    return {finding.check for finding in outcome.findings if not finding.passed}


def test_each_planted_fault_is_caught_in_the_tensor_that_it_spoils(bench, in_process):
    spoiled = {
        "frozen_bias": ["gradient of bias_hh_l0"],
        "steep_gradient": ["gradient of weight_hh_l0"],
        "detached_state": ["gradient of c0"],
        "drifts": "y",
        "starts_badly": "y",
        "swapped_gates": "y",
        "nan": "y",
    }
    models = ",".join([*spoiled, "stale_weights", "sound", "raises", "triton"])
    finished = bench("verify", *TINY, "--device", "cpu", "--plugin", FAULTY, "--models", models, "--out", "out")
    assert finished.status == 1
    assert "8 wrong, 1 ok, 1 failed, 1 skipped" in finished.stdout and "Traceback" in finished.stderr

    rows = pd.read_csv("out/verify.csv", keep_default_na=False, na_values="")  # one model is named nan
    wrong = rows[rows["status"] == "wrong"]
    in_iteration = wrong[wrong["check"] == "iteration"].groupby("model")["tensor"].agg(list)
    for model, tensors in spoiled.items():
        assert in_iteration[model] == tensors or in_iteration[model][0] == tensors
    assert set(wrong.loc[wrong["model"] == "stale_weights", "check"]) == {"training"}
    assert wrong.query("model == 'steep_gradient'")["rel_error"].iloc[0] == pytest.approx(0.01, rel=1e-3)
    sound = rows[rows["model"] == "sound"]
    assert (sound["rel_error"] < sound["tolerance"]).all()
    assert set(sound["check"]) == {"iteration", "inference", "training"}
    assert rows.query("model in ('raises', 'triton')")["status"].tolist() == ["failed", "skipped"]

    before = Path("out/verify.csv").read_bytes()
    again = bench("verify", "--out", "out")
    assert again.status == 2 and "already exists" in again.stderr
    assert Path("out/verify.csv").read_bytes() == before


@pytest.mark.slow
def test_verify_uses_the_interpreter_and_run_never_does(bench, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    args = "--seq-len", 2, "--batch", 2, "--input-size", 3, "--hidden-size", 4, "--device", "cpu"
    assert bench("verify", *args, "--models", "rnn_tanh_triton", "--out", "out").status == 0
    assert set(pd.read_csv("out/verify.csv")["backend"]) == {"triton-streamed"}

    monkeypatch.setattr(Worker, "_spawn", lambda worker: pytest.fail("there is nothing to measure"))
    timed = bench("run", *args, "--models", "rnn_tanh_triton")
    assert timed.status == 1 and "needs an NVIDIA GPU" in timed.stdout


@pytest.mark.parametrize(
    ("model", "layers", "layout"),
    [
        ("gru_triton", 1, "haste"),
        ("triton_layernorm_output", 1, "haste"),
        ("indrnn_triton_layernorm", 1, "haste"),
        ("triton_layernorm_gates", 2, "di-engine"),
        ("triton_layernorm", 2, "fastrnns"),
    ],
)
def test_a_fused_model_gets_every_check(model, layers, layout):
    outcome = verify(model, layers=layers)
    assert outcome.status == "ok", outcome.message
    checks = {finding.check for finding in outcome.findings}
    assert checks == {"iteration", "inference", "zoneout 0.5", f"{layout} layout", "training"}
    assert {"gradient of x", "gradient of h0", "gradient of bias_hh_l0"} <= {found.tensor for found in outcome.findings}


def test_zoneout_in_reverse_is_checked_under_one_seed():
    outcome = verify("jit_zoneout", bidirectional=True)
    assert outcome.status == "ok", outcome.message
    assert "zoneout 0.5" in {finding.check for finding in outcome.findings}


def test_a_module_that_ignores_zoneout_is_caught(monkeypatch):
    gru = fk.GRU
    monkeypatch.setattr(fk, "GRU", lambda *sizes, zoneout, **options: gru(*sizes, **options))
    assert failed_checks(verify("gru_triton")) == {"zoneout 0.5"}


def test_a_wrong_order_of_gates_is_caught_although_it_survives_the_round_trip(monkeypatch):
    export, load = fk.export_weights, fk.load_weights

    def reverse_gates(weights):
        return {**weights, "kernel": torch.cat(weights["kernel"].chunk(3, dim=1)[::-1], dim=1)}

    monkeypatch.setattr(fk, "export_weights", lambda module, layout: reverse_gates(export(module, layout)))
    monkeypatch.setattr(
        fk, "load_weights", lambda module, weights, layout: load(module, reverse_gates(weights), layout)
    )
    assert failed_checks(verify("gru_triton")) == {"haste layout"}


@pytest.mark.parametrize("precision", ["bf16", "amp-fp16"])
@pytest.mark.parametrize("model", ["rnn_relu_cudnn", "jit_layernorm"])
def test_correct_models_pass_in_low_precision(model, precision):
    outcome = verify(model, precision=precision, hidden_size=32)
    assert outcome.status == "ok", outcome.message
