"""The built-in models, measured in this process on the CPU."""

import pytest
import torch

from fastrnn_bench.measure.worker.jobs import JobRunner
from fastrnn_bench.models import registry, requirements
from fastrnn_bench.models.definition import Unsupported
from tests.bench.helpers import CPU, ROOT, measure, task

MODELS = dict(registry.models())
RECURRENT = [name for name, model in MODELS.items() if model.group != "cnn" and not model.backend]  # test_rivals.py
UNIDIRECTIONAL = ["jit_simple", "jit_multilayer"]
PROJECTING = [
    *("cudnn", "aten", "cudnn_dropout", "vl_cudnn", "cudnn_layernorm"),
    *("triton", "triton_dropout", "triton_zoneout", "vl_triton"),
]


def assert_right(name, phase, **sizes):
    """On a CPU the fused modules run in plain torch, so this checks their creators against the references too."""
    outcome = measure(name, "forward" if (name, phase) == ("cudnn_layernorm", "train") else phase, **sizes)
    assert outcome.status == "ok", outcome.message
    assert 0 < outcome.rel_error < 1e-5


@pytest.mark.parametrize("name", RECURRENT)
def test_every_model_is_right_with_two_layers_and_directions(name, cheap_compile):
    assert_right(name, "train", layers=2, bidirectional=name not in UNIDIRECTIONAL)


@pytest.mark.slow
@pytest.mark.parametrize("phase", ["inference", "train"])
@pytest.mark.parametrize("name", RECURRENT)
def test_every_model_is_right_with_three_layers(name, phase, cheap_compile):
    assert_right(name, phase, layers=3)


@pytest.mark.parametrize("name", RECURRENT)
@pytest.mark.filterwarnings("ignore:LSTM with projections is not supported with oneDNN")
def test_a_model_is_right_with_a_projection_or_refuses_it(name, cheap_compile):
    if name in PROJECTING:
        assert_right(name, "train", layers=2, bidirectional=True, proj_size=2)
    else:
        with pytest.raises(Unsupported, match="--proj-size"):
            measure(name, proj_size=2)


def test_every_baseline_is_compared_with_a_torchscript_loop_and_a_fused_model():
    by_baseline = {}
    for name in RECURRENT:
        if baseline := MODELS[name].workload.baseline_at(task("", layers=2).case):
            by_baseline.setdefault(baseline, []).append(MODELS[name])
    assert "cudnn" in by_baseline
    for baseline, models in by_baseline.items():
        assert baseline in [model.name for model in models]
        assert {requirements.torchscript, requirements.triton} <= {model.unavailable for model in models}


@pytest.mark.parametrize("model", UNIDIRECTIONAL)
def test_a_model_with_one_direction_refuses_two(model):
    with pytest.raises(Unsupported, match="bidirectional"):
        measure(model, bidirectional=True)


def test_compile_stays_compiled_through_a_long_sweep(cheap_compile):
    runner = JobRunner(CPU)
    for hidden_size in range(2, 7):  # four graphs each, against a limit of eight
        outcome = runner.measure(task("compile", hidden_size=hidden_size, layers=2, seq_len=2))
        assert (outcome.status, outcome.backend) == ("ok", "inductor"), outcome.message


def test_what_a_machine_lacks_is_named(monkeypatch):
    monkeypatch.setenv("PYTORCH_JIT", "0")
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setattr(requirements.importlib.util, "find_spec", lambda name: None)
    models = registry.models()
    assert "no TorchScript" in models["jit_premul"].unavailable(CPU)
    assert "C++ compiler" in models["compile"].unavailable(CPU)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    assert "not installed" in models["triton"].unavailable(torch.device("cuda"))
    assert "pip install torchvision" in models["resnet50_jit"].unavailable(CPU)
    assert models["py"].unavailable(CPU) is None


def test_the_docs_list_every_model():
    page = (ROOT / "docs/method.md").read_text()
    assert [name for name in MODELS if f"`{name}`" not in page] == []


@pytest.mark.parametrize("name", ["resnet18", "resnet18_jit"])
@pytest.mark.filterwarnings("ignore:Converting a tensor to a Python boolean")
def test_a_resnet_is_unchecked_and_refuses_more_layers(name, monkeypatch):
    pytest.importorskip("torchvision")
    monkeypatch.setattr("fastrnn_bench.models.workloads.resnets.IMAGE_SIDE", 32)
    outcome = measure(name)
    assert (outcome.status, outcome.rel_error) == ("ok", None)
    assert outcome.message.startswith("unchecked")
    assert outcome.backend == ("torchscript" if name.endswith("jit") else "torch")
    with pytest.raises(Unsupported, match="more layers"):
        measure(name, layers=2)
