"""What only a GPU can show. The models run in workers, so that a broken capture cannot reach other tests."""

import json
from pathlib import Path

import pytest

import fastrnn_bench as fb
from fastrnn_bench.measure.planning.config import presets
from fastrnn_bench.results.trace import summarise
from tests.bench.helpers import FAULTY

pytestmark = pytest.mark.gpu

SMALL = ("--seq-len", 32, "--batch", 16, "--input-size", 64, "--hidden-size", 128, "--rounds", 1, "--nloops", 10)


def run(bench, *args):
    finished = bench(*SMALL, "--out", "run", *args)
    print(finished.stdout, finished.stderr)
    return finished.status, fb.load_results("run")


def test_every_phase_in_both_launch_modes(bench):
    status, results = run(bench, "--models", "cudnn,aten,py,jit_premul,triton")
    assert status == 0
    assert set(results["launch"]) == {"eager", "graph"} and set(results["status"]) == {"ok"}
    backends = results.groupby("model")["backend"].agg(set)
    assert list(backends[["cudnn", "aten", "jit_premul"]]) == [{"cudnn"}, {"torch"}, {"torchscript"}]
    assert all(backend.startswith("triton") for backend in backends["triton"])

    memory = results.pivot(index=["model", "phase"], columns="launch", values="peak_mem_mb")
    assert 0.25 <= memory["eager"]["py", "inference"] < memory["eager"]["py", "train"] < 16  # y alone is 0.25 MiB
    assert json.loads(Path("run/run.json").read_text())["machine"]["driver_version"]


def test_registered_cells_run_fused_one_after_another(bench):
    models = "peephole_triton,adaptive_lif_triton,mingru_triton"
    status, results = run(bench, "--plugin", presets()["cells"].with_suffix(".py"), "--models", models)
    assert status == 0 and set(results["status"]) == {"ok"}
    assert results["backend"].str.startswith("triton").all()


def test_every_precision_is_right_and_is_what_it_says(bench):
    precisions = "fp32,tf32,fp16,bf16,amp-fp16,amp-bf16"
    status, results = run(bench, "--models", "cudnn,py,jit,triton", "--phase", "train", "--precision", precisions)
    others = results[results["status"] != "ok"][["model", "precision", "status"]].drop_duplicates()
    assert status == 0 and others.to_numpy().tolist() == [["jit", "amp-bf16", "skipped"]]
    errors = results[results["model"] == "py"].groupby("precision")["rel_error"].max()
    assert errors["fp32"] < 1e-5 < errors["tf32"] < errors["bf16"]


def test_faults_on_the_device_cost_only_their_own_rows(bench):
    models = "synchronises,faults_the_device,remembers,sound"
    status, results = run(bench, "--plugin", FAULTY, "--models", models, "--phase", "inference", "--precision", "fp32")
    assert status == 1
    assert results.groupby("model")["status"].agg(list).to_dict() == {
        "synchronises": ["ok", "skipped"],
        "faults_the_device": ["failed", "failed"],
        "remembers": ["ok", "wrong"],
        "sound": ["ok", "ok"],
    }
    assert results.loc[results["status"] == "skipped", "message"].item().startswith("cannot be captured")


def test_steps_random_models_and_lengths_under_graph_replay(bench):
    models = "cudnn,triton,cudnn_dropout,triton_zoneout,vl_cudnn,vl_triton"
    status, results = run(bench, "--models", models, "--layers", 2, "--phase", "train,step")
    assert status == 0
    assert list(results.query("status != 'ok'")[["model", "launch"]].drop_duplicates().squeeze()) == [
        "vl_cudnn",
        "graph",
    ]


def test_a_profile_shows_that_the_fused_model_launches_less(bench):
    finished = bench("profile", *SMALL[:8], "--models", "py,triton", "--out", "traces")
    print(finished.stdout, finished.stderr)
    assert finished.status == 0
    py, triton = (summarise(path.read_text(), on_gpu=True) for path in sorted(Path("traces").iterdir()))
    assert 0 < 10 * triton.launches < py.launches
