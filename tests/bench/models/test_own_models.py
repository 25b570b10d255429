"""Users' own models: from a plugin, a script or a notebook, taking either `problem` or fastrnns's keywords."""

import linecache
import threading
from pathlib import Path

import pytest

import fastrnn_bench as fb
from fastrnn_bench import factory
from fastrnn_bench.models.definition import Unsupported
from fastrnn_bench.models.plugins import load_plugins
from tests.bench.helpers import FAULTY, ROOT, TINY, measure, needs_torchscript

CELL = """
import torch
import fastrnn_bench as fb
from fastrnn_bench._compat import jit_script

def step(x, h, w_ih, w_hh, bias):
    return torch.tanh(x @ w_ih.t() + h @ w_hh.t() + bias)

@jit_script
def add(a, b):
    return a + b

@fb.register("mine", group="rnn")
def mine(problem):
    scripted, (w_ih, w_hh, b_ih, b_hh) = jit_script(step), problem.weights.values()
    def forward(x, h):
        y = torch.cat([h := scripted(row, h, w_ih, w_hh, add(b_ih, b_hh)) for row in x])
        return y, h * FACTOR
    setup = lambda result: (result[0], problem.grad_output)
    return fb.ModelDef(problem.inputs, problem.weights.values(), forward, setup, torch.autograd.backward)
"""


def test_the_example_plugin(bench, in_process):
    plugin, models = ROOT / "scripts/examples/plugin.py", "my_gru,gru_cudnn,my_peephole"
    options = "--device", "cpu", "--layers", "1,2", "--phase", "train", "--rounds", 1, "--nloops", 2
    finished = bench(*TINY, "--plugin", plugin, "--models", models, *options)
    assert finished.status == 0 and "unchecked" in finished.stdout
    rows = fb.load_results("results").set_index(["model", "layers"])
    assert rows["status"].tolist() == ["ok", "ok", "ok", "skipped", "ok", "skipped"]
    assert rows["rel_error"]["my_gru", 1] < 1e-5 and rows["speedup"]["my_gru", 1] > 0
    assert rows["message"]["my_gru", 2] == "has one layer and one direction"


@needs_torchscript
@pytest.mark.slow
def test_a_model_from_a_notebook_cell_that_ran_twice(monkeypatch):
    """As in IPython, the source is only in linecache, and the definitions are in no module that can be imported."""
    monkeypatch.setitem(linecache.cache, "<cell-1>", (len(CELL), None, CELL.splitlines(keepends=True), "<cell-1>"))
    for factor in (2, 1):
        exec(compile(CELL, "<cell-1>", "exec"), {"__name__": "__main__", "FACTOR": factor})
    sizes = {"seq_len": 4, "batch": 3, "input_size": 5, "hidden_size": range(6, 8)}
    rows = fb.run(models=["mine", "rnn_tanh_cudnn"], **sizes, device="cpu", phase="train", rounds=1, nloops=2)
    assert rows["status"].tolist() == ["ok"] * 4, rows["message"].tolist()
    assert rows["speedup"].notna().all() and rows.equals(fb.load_results("results"))


def test_run_refuses_before_any_work(tmp_path):
    lock = threading.Lock()
    fb.register("locked", group="lstm")(lambda problem: lock)
    with pytest.raises(ValueError, match=r"'locked' uses something that cannot be sent.*lock"):
        fb.run(models="locked")
    with pytest.raises(ValueError, match="Did you mean 'hidden_size'"):
        fb.run(hiden_size=3)
    assert not list(tmp_path.iterdir())


def test_a_plugins_model_cannot_be_replaced():
    load_plugins([FAULTY])
    with pytest.raises(ValueError, match="already a model named 'sound'"):
        fb.register("sound", group="lstm")(lambda problem: None)


def test_a_fastrnns_creator_gets_only_the_keywords_that_it_takes():
    given = []

    @fb.register("some", group="lstm")
    def some(hiddenSize, device, other="kept"):
        given.append((hiddenSize, device, other))
        model = factory.lstm_creator(script=False, seqLength=2, hiddenSize=hiddenSize, device=device)
        return model._replace(params=iter(model.params))

    fb.register("every", group="lstm")(lambda **kwargs: given.append(kwargs) or factory.pytorch_lstm_creator(**kwargs))
    outcome = measure("some")
    assert (outcome.status, outcome.rel_error, outcome.message[:9]) == ("ok", None, "unchecked")
    assert measure("every", layers=2, seed=9).status == "ok"
    sizes = {"seqLength": 4, "numLayers": 2, "inputSize": 5, "hiddenSize": 6, "miniBatch": 3}
    assert given == [(6, "cpu", "kept"), {**sizes, "device": "cpu", "seed": 9}]

    for changes in {"precision": "bf16"}, {"bidirectional": True}, {"layers": 2}, {"proj_size": 2}:
        with pytest.raises(Unsupported):
            measure("some", **changes)


@pytest.mark.parametrize(
    ("name", "options", "creator", "message"),
    [
        ("cudnn", {"group": "lstm"}, lambda problem: None, "already a model named 'cudnn'"),
        ("a,b", {"group": "lstm"}, lambda problem: None, "no commas"),
        ("mine", {"group": "lsmt"}, lambda problem: None, "Did you mean 'lstm'"),
        ("mine", {"group": "lstm", "computes": "sums"}, lambda problem: None, "unknown workload 'sums'"),
        ("mine", {"group": "lstm"}, lambda sizes: None, "argument named 'problem'.* missing .*'sizes'"),
    ],
)
def test_a_bad_registration_is_refused(name, options, creator, message):
    with pytest.raises(ValueError, match=message):
        fb.register(name, **options)(creator)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("import sys; sys.exit(0)", "SystemExit"),
        ("import fastrnn_bench as fb; fb.register('mine', group='lstm', computes=len)", "the name of a workload"),
    ],
)
def test_a_plugin_that_does_not_load_is_named_in_one_line(bench, source, cause):
    Path("mine.py").write_text(source)
    finished = bench("--plugin", "mine.py", "--models", "cudnn")
    (line,) = finished.stderr.splitlines()
    assert finished.status == 2 and "the plugin mine.py" in line and cause in line
