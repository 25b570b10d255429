"""The built-in models and the check, measured in this process on the CPU."""

import pytest
import torch

import fastrnn_bench as fb
from fastrnn_bench.measure.checks.reference import Reference
from fastrnn_bench.measure.worker import timers
from fastrnn_bench.measure.worker.harness import ModelHarness
from fastrnn_bench.measure.worker.jobs import JobRunner
from fastrnn_bench.measure.worker.optimiser import Optimiser
from fastrnn_bench.models import building, needs, registry
from fastrnn_bench.models.definition import Unsupported
from fastrnn_bench.models.functions.cells import LSTM
from fastrnn_bench.models.plugins import load_plugins
from fastrnn_bench.models.precision import PRECISIONS
from tests.bench.helpers import FAULTY, measure, task

CPU = torch.device("cpu")
ONE_WAY = ["jit_simple", "jit_multilayer"]
TWO_WAY = ["cudnn", "aten", "py", "jit", "jit_premul", "jit_premul_bias"]


@pytest.mark.parametrize("phase", ["inference", "train"])
@pytest.mark.parametrize("model", TWO_WAY + ONE_WAY)
def test_every_model_is_right_with_three_layers(model, phase):
    outcome = measure(model, phase, layers=3)
    assert outcome.status == "ok", outcome.message
    assert 0 < outcome.rel_error < 1e-5
    assert len(outcome.times_ms) == 2


@pytest.mark.parametrize("model", TWO_WAY)
def test_both_directions(model):
    outcome = measure(model, layers=2, bidirectional=True)
    assert outcome.status == "ok", outcome.message


@pytest.mark.parametrize("model", ONE_WAY)
def test_a_model_with_one_direction_refuses_two(model):
    with pytest.raises(Unsupported, match="bidirectional"):
        measure(model, bidirectional=True)


@pytest.mark.parametrize("precision", ["fp16", "bf16", "amp-fp16", "amp-bf16"])
def test_low_precisions_really_round_and_still_pass(precision):
    outcome = measure("py", precision=precision)
    assert outcome.status == "ok", outcome.message
    assert outcome.rel_error > 1e-4


def test_compile_stays_compiled_through_a_long_sweep(cheap_compile):
    bench = JobRunner(CPU)
    for hidden_size in range(2, 7):  # four graphs each, against a limit of eight
        outcome = bench.measure(task("compile", hidden_size=hidden_size, layers=2, seq_len=2))
        assert (outcome.status, outcome.backend) == ("ok", "inductor"), outcome.message


def test_backend_is_what_ran():
    assert measure("cudnn").backend == ("onednn" if torch.backends.mkldnn.is_available() else "torch")
    assert measure("aten").backend == "torch"
    assert measure("jit").backend == "torchscript"
    assert torch.backends.mkldnn.enabled and torch.backends.cudnn.enabled


def test_backend_of_our_module_comes_from_its_planner(monkeypatch):
    import fastrnn_kernels as fk

    asked = []

    class Explanation:
        backend = "triton-made-up"

    monkeypatch.setattr(
        fk, "explain", lambda *call, **more: asked.append(torch.is_autocast_enabled("cpu")) or Explanation
    )
    fb.register("ours", group="lstm")(
        lambda problem: building.without_vendor_libraries(building.module_model(problem, fk.LSTM))
    )
    outcome = measure("ours", precision="amp-bf16")
    assert (outcome.status, outcome.backend, asked) == ("ok", "triton-made-up", [True])


@pytest.mark.parametrize(
    ("model", "phase", "message"),
    [
        ("nan", "forward", "y holds NaN"),
        ("drifts", "inference", "y is off by 1.0e-02"),
        ("grows", "forward", "y has shape (8, 3, 6), not (4, 3, 6)"),
        ("swapped_gates", "train", "y is off by"),
        ("frozen_bias", "backward", "gradient of bias_hh_l0 is missing"),
        ("steep_gradient", "train", "gradient of weight_hh_l0 is off by 1.0e-02"),
        ("stale_weights", "step", "the output does not follow a change of the weights"),
    ],
)
def test_a_planted_fault_is_wrong_and_harms_no_rival(model, phase, message):
    load_plugins([FAULTY])
    bench = JobRunner(CPU)
    outcome = bench.measure(task(model, phase))
    assert outcome.status == "wrong"
    assert outcome.message.startswith(message)
    assert bench.measure(task("sound", phase)).status == "ok"


def test_the_reference_is_torchs_lstm_and_names_every_tensor():
    case = task("cudnn", layers=2, bidirectional=True).case
    reference = Reference(LSTM, case, CPU)
    problem = reference.problem()
    subject = ModelHarness(building.module_model(problem, torch.nn.LSTM), problem, None, autograd=True)
    findings = reference.check(subject.iterate(backward=True), subject.gradients())
    gradients = {f"gradient of {name}" for name in ["x", *torch.nn.LSTM(1, 1, 2, bidirectional=True).state_dict()]}
    assert {finding.tensor for finding in findings} == {"y", "h", "c"} | gradients
    assert max(finding.error for finding in findings) < 1e-6


def test_the_seed_alone_decides_the_tensors():
    first, again, other = (LSTM.draw(task("py", seed=seed).case) for seed in (1, 1, 2))
    for pick in (lambda p: p.inputs[0], lambda p: p.weights["bias_hh_l0"], lambda p: p.grad_output):
        assert torch.equal(pick(first), pick(again))
        assert not torch.equal(pick(first), pick(other))


@pytest.mark.parametrize(
    ("phase", "ms"), [("inference", 1), ("forward", 1), ("backward", 100), ("train", 101), ("step", 1101)]
)
def test_each_phase_times_its_own_part_and_never_the_setup(phase, ms, monkeypatch):
    now, grad_modes = [0.0], set()

    def costing(cost_ms, function):
        def call(*args):
            now[0] += cost_ms / 1e3
            return function(*args)

        return call

    @fb.register("clocked", group="lstm")
    def clocked(problem):
        model = building.module_model(problem, torch.nn.LSTM)
        model.forward.register_forward_pre_hook(lambda *call: grad_modes.add(torch.is_grad_enabled()))
        return model._replace(
            forward=costing(1, model.forward),
            backward_setup=costing(10, model.backward_setup),
            backward=costing(100, model.backward),
        )

    monkeypatch.setattr(Optimiser, "step", costing(1000, Optimiser.step))
    monkeypatch.setattr(Optimiser, "rewind", costing(10_000, Optimiser.rewind))
    monkeypatch.setattr(timers, "time", type("Clock", (), {"perf_counter": lambda: now[0]}))
    assert measure("clocked", phase).times_ms == pytest.approx([ms, ms])
    assert grad_modes == {phase != "inference"}


@pytest.mark.parametrize(("precision", "on"), [("tf32", True), ("fp32", False)])
def test_tf32_switches_move_together_and_stay_readable(precision, on):
    PRECISIONS[precision].activate()
    backends = torch.backends
    assert {backends.cuda.matmul.fp32_precision, backends.cudnn.rnn.fp32_precision} == {"tf32" if on else "ieee"}
    assert (backends.cuda.matmul.allow_tf32, backends.cudnn.allow_tf32) == (on, on)
    assert torch.get_float32_matmul_precision() == ("high" if on else "highest")


@pytest.mark.parametrize(
    ("precision", "override", "noted"), [("tf32", "0", True), ("tf32", "1", False), ("fp32", "0", False)]
)
def test_a_tf32_row_says_when_the_environment_makes_it_strict(precision, override, noted, monkeypatch):
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", override)
    outcome = measure("py", "inference", precision=precision)
    assert (outcome.status, "NVIDIA_TF32_OVERRIDE=0" in outcome.message) == ("ok", noted)


def test_what_a_machine_lacks_is_named(monkeypatch):
    monkeypatch.setenv("PYTORCH_JIT", "0")
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setattr(needs.importlib.util, "find_spec", lambda name: None)
    models = registry.models()
    assert "no TorchScript" in models["jit_premul"].unavailable(CPU)
    assert "C++ compiler" in models["compile"].unavailable(CPU)
    assert "not installed" in models["triton"].unavailable(torch.device("cuda"))
    assert "pip install torchvision" in models["resnet50_jit"].unavailable(CPU)
    assert models["py"].unavailable(CPU) is None


@pytest.mark.parametrize(
    ("name", "options", "creator", "message"),
    [
        ("cudnn", {"group": "lstm"}, lambda problem: None, "already a model named 'cudnn'"),
        ("a,b", {"group": "lstm"}, lambda problem: None, "no commas"),
        ("mine", {"group": "lsmt"}, lambda problem: None, "Did you mean 'lstm'"),
        ("mine", {"group": "lstm", "computes": "sums"}, lambda problem: None, "unknown function 'sums'"),
        ("mine", {"group": "lstm"}, lambda sizes: None, "argument named 'problem'.* missing .*'sizes'"),
    ],
)
def test_a_bad_registration_is_refused(name, options, creator, message):
    with pytest.raises(ValueError, match=message):
        fb.register(name, **options)(creator)
