"""Takes away each private or version-dependent name of torch in turn. Measuring has to go on without it."""

import importlib
import sys
from pathlib import Path

import pytest
import torch

import fastrnn_bench as fb
from fastrnn_bench import _compat, factory
from fastrnn_bench.measure.manager.process import Worker
from fastrnn_bench.measure.messages import Reply
from fastrnn_bench.models import registry, serialization
from fastrnn_bench.models.precision import PRECISIONS
from tests.bench.helpers import CPU, ROOT, TINY, measure, needs_torchscript, timed

pytestmark = pytest.mark.filterwarnings("error::FutureWarning:fastrnn_bench", "error::DeprecationWarning:fastrnn_bench")

SIZES = {"seqLength": 3, "inputSize": 2, "hiddenSize": 2, "miniBatch": 2, "device": "cpu", "seed": 0}


def remove_torchscript_function(monkeypatch, name):
    monkeypatch.delattr(torch.jit, name, raising=False)
    monkeypatch.setitem(sys.modules, _compat.TORCHSCRIPT_MODULES[name], None)


@pytest.fixture(params=["removed", "switched off"])
def no_torchscript(request, monkeypatch):
    if request.param == "switched off":
        monkeypatch.setenv("PYTORCH_JIT", "0")
    else:
        for name in _compat.TORCHSCRIPT_MODULES:
            remove_torchscript_function(monkeypatch, name)


def double(x):
    return 2 * x


def test_no_other_module_uses_a_private_or_removed_name():
    sources = [path for path in (ROOT / "fastrnn_bench").rglob("*.py") if path.name != "_compat.py"]
    code = {path: path.read_text().replace("torch.__version__", "") for path in sources}
    names = "torch._", "torch.jit.script(", "torch.jit.trace(", "torch.jit.load(", "profiler_legacy", "allow_tf32"
    assert [(path.name, name) for path in sources for name in names if name in code[path]] == []


@needs_torchscript
def test_torchscript_works_without_its_public_names(monkeypatch):
    """The names are hidden from this package alone, because a torch that still has them uses them itself."""
    find, hidden = _compat._find, {("torch.jit", name) for name in _compat.TORCHSCRIPT_MODULES}
    monkeypatch.setattr(_compat, "_find", lambda *place: None if place in hidden else find(*place))
    outcome = measure("jit")
    assert (outcome.status, outcome.backend) == ("ok", "torchscript")
    assert "aten::linear" in str(_compat.jit_trace(torch.nn.Linear(2, 2), torch.ones(2)).graph)
    loaded = _compat.load_script_function(_compat.save_script_function(_compat.jit_script(double)))
    assert loaded(torch.ones(1)).item() == 2


@needs_torchscript
def test_without_tracing_only_the_traced_models_are_skipped(monkeypatch):
    pytest.importorskip("torchvision")
    remove_torchscript_function(monkeypatch, "trace")
    assert "no TorchScript" in registry.models()["resnet18_jit"].unavailable(CPU)
    assert registry.models()["jit"].unavailable(CPU) is None


@needs_torchscript
@pytest.mark.parametrize("name", ["load", "ScriptFunction"])
def test_a_scripted_global_that_cannot_reach_a_worker_is_refused_clearly(name, monkeypatch):
    scripted = _compat.jit_script(double)
    fb.register("mine", group="lstm")(lambda problem: scripted)
    if name == "load":
        remove_torchscript_function(monkeypatch, name)
    else:
        monkeypatch.delattr(torch.jit, name)
    with pytest.raises(ValueError, match="cannot be sent to a worker"):
        serialization.serialize(registry.models()["mine"])


@pytest.mark.parametrize("group", ["lstm", "varlen", "layernorm", "gru", "rnn", "indrnn", "all"])
def test_without_torchscript_every_row_keeps_a_baseline(group, no_torchscript, monkeypatch):
    monkeypatch.setattr(Worker, "measure", lambda worker, task: Reply(timed(1.0)))
    rows = fb.run(group=group, layers=2, device="cpu", phase="train", rounds=1).set_index("model")
    scripted = rows[rows.index.str.contains("jit")]
    assert len(scripted) and set(scripted["status"]) == {"skipped"}
    baselines = set(rows.query("group != 'cnn'")["baseline"]) - {""}
    assert set(rows.loc[list(baselines), "status"]) == {"ok"}


def test_a_named_baseline_brings_its_replacement_and_the_run_resumes(bench, no_torchscript, monkeypatch):
    monkeypatch.setattr(Worker, "measure", lambda worker, task: Reply(timed(1.0)))
    args = *TINY, "--device", "cpu", "--models", "indrnn_jit", "--phase", "train", "--out", "run"
    assert bench(*args).status == 0
    assert list(fb.load_results("run")["model"]) == ["indrnn_jit", "indrnn_compile"]
    before = Path("run/results.csv").read_bytes()
    assert bench(*args, "--resume").status == 0
    assert Path("run/results.csv").read_bytes() == before


def test_without_torchscript_the_factory_warns_and_runs_eagerly(no_torchscript):
    with pytest.warns(UserWarning, match="no TorchScript"):
        loop = factory.lstm_creator(**SIZES)
    module = factory.pytorch_lstm_creator(**SIZES)
    torch.testing.assert_close(loop.forward(*loop.inputs), module.forward(*module.inputs))
    with pytest.warns(UserWarning, match="no TorchScript"):
        assert isinstance(factory.imagenet_cnn_creator(torch.nn.Flatten)(**SIZES).forward, torch.nn.Flatten)


@needs_torchscript
@pytest.mark.parametrize(
    ("switch", "name"), [(switch, name) for switch, names in _compat.JIT_SWITCHES.items() for name in names if name]
)
def test_a_missing_switch_is_named_in_the_torchscript_rows_only(switch, name, monkeypatch):
    options = (("fuser", "te"), (switch, 2)) if switch.startswith("cuda_pointwise") else (("fuser", "te"),)
    with monkeypatch.context() as patch:
        patch.delattr(torch._C, name)
        scripted, plain = (measure(model, "inference", jit=options) for model in ("jit", "py"))
    assert (scripted.status, plain.status, plain.message) == ("ok", "ok", "")
    assert scripted.message == f"this torch has no TorchScript switch for {switch}, so it was not set"


@pytest.mark.parametrize(("module", "name"), _compat.LEGACY_PROFILER)
def test_the_backend_is_observed_without_the_legacy_profiler(module, name, monkeypatch, cheap_compile):
    models = ["cudnn", "py", *["jit"] * _compat.has_torchscript(), *["compile"] * (name == "profile")]
    expected = [measure(model, "inference").backend for model in models]
    monkeypatch.delattr(importlib.import_module(module), name)
    assert [measure(model, "inference").backend for model in models] == expected
    assert len(set(expected[1:])) == len(expected[1:])


def test_tf32_is_set_without_the_deprecated_switch(monkeypatch):
    class Matmul:
        __slots__ = ("fp32_precision",)

    monkeypatch.setattr(torch.backends.cuda, "matmul", Matmul())
    PRECISIONS["tf32"].activate()
    assert torch.backends.cuda.matmul.fp32_precision == torch.backends.cudnn.rnn.fp32_precision == "tf32"
    monkeypatch.undo()
