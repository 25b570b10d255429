"""What a user of fastrnns keeps: the command, its output, and the creators."""

import json
import re

import pytest
import torch

import fastrnn_bench as fb
from fastrnn_bench import factory
from fastrnn_bench.measure.manager.process import Reply, Worker
from fastrnn_bench.measure.worker.harness import tensors_in
from fastrnn_bench.models import needs
from fastrnn_bench.results.schema import NO_BACKWARD
from fastrnn_bench.results.stats import Outcome
from tests.bench.helpers import needs_torchscript, timed

SIZES = {"seqLength": 10, "inputSize": 5, "hiddenSize": 6, "miniBatch": 3, "device": "cpu", "seed": 17}


@needs_torchscript
def test_the_json_is_all_that_stdout_holds(bench):
    sizes = "--seqLength 20 --miniBatch 4 --hiddenSize 32 --inputSize 32"
    finished = bench(
        *f"fastrnns --group rnns --rnns cudnn jit {sizes} --device cpu --nloops 5 --print-json oss".split()
    )
    assert finished.status == 0 and finished.stdout.count("\n") == 1
    rows = fb.load_results("results")
    means = rows.set_index(["phase", "model"])["mean_ms"]
    assert json.loads(finished.stdout) == {"lstm": dict(means["forward"]), "lstm-backward": dict(means["backward"])}
    assert rows[["samples", "rounds", "variant"]].drop_duplicates().values.tolist() == [
        [5, 1, "fuser=te input_grad=false"]
    ]


@pytest.fixture
def asked(monkeypatch):
    """Stands in for the workers, and lists the tasks that reach one."""
    tasks = []

    def measure(worker, task):
        tasks.append(task)
        if task.backward and task.model == "cudnn_layernorm":
            return Reply(Outcome(status="skipped", message=NO_BACKWARD))
        if task.backward and task.model == "jit_premul":
            return Reply(Outcome(status="wrong", message="planted"))
        return Reply(timed(4.0, 5.0) if task.backward else timed(2.0, 2.5))

    monkeypatch.setattr(Worker, "measure", measure)
    monkeypatch.setattr(needs.importlib.util, "find_spec", lambda name: True)  # torchvision may be missing
    return tasks


@needs_torchscript
def test_the_defaults_and_the_order_of_the_groups(bench, asked):
    finished = bench("fastrnns", "--device", "cpu", "--variable_lstms", "--numLayers", 2, "--print-json")
    printed = json.loads(finished.stdout)
    assert list(printed) == [group + end for group in ("vl_lstm", "lstm", "resnet") for end in ("", "-backward")]
    assert list(printed["vl_lstm"]) == ["vl_cudnn", "vl_jit", "vl_py"] and len(printed["resnet"]) == 4
    assert list(printed["lstm"]) == ["cudnn", "aten", "jit", "jit_premul_bias", "jit_simple", "jit_multilayer", "py"]
    assert finished.status == 1 and "jit_premul (wrong): planted" in finished.stderr and "slow" in finished.stderr
    assert {(task.warmup, task.nloops, task.launch) for task in asked} == {(10, 100, "eager")}
    assert {(task.case.seq_len, task.case.batch, task.case.layers) for task in asked} == {(100, 64, 2), (1, 32, 1)}


@needs_torchscript
def test_the_table(bench, asked):
    runners = "--group", "rnns", "--rnns", "jit_layernorm_decom", "cudnn_layernorm"
    pointwise = "--cuda_pointwise_block_count", 4, "--cuda-pointwise-loop-level", 3
    finished = bench("fastrnns", "--device", "cpu", *runners, *pointwise, "--fuser", "old", "--sep", "|")
    assert (finished.status, finished.stdout) == (0, "")
    assert finished.stderr.startswith("Namespace(seqLength=100, numLayers=1,")
    assert (
        "Benchmarking LSTMs...\n"
        "            name|         avg_fwd|         std_fwd|        info_fwd|         avg_bwd|         std_bwd|"
        "        info_bwd\n"
        "jit_layernorm_de|            2.25|          0.3536|            None|             4.5|          0.7071|"
        "            None\n"
        " cudnn_layernorm|            2.25|          0.3536|            None|               0|               0|"
        "            None\n\n* cudnn_layernorm does less work"
    ) in finished.stderr
    assert asked[0].case.jit == (("fuser", "old"), ("cuda_pointwise_loop_level", 3), ("cuda_pointwise_block_count", 4))


def test_pep_has_a_line_for_each_iteration(bench, asked):
    finished = bench("fastrnns", "--device", "cpu", "--group", "cnns", "--cnns", "py", "--print-json", "pep")
    expected = [("resnet-py", 2.0), ("resnet-py", 2.5), ("resnet-backward-py", 4.0), ("resnet-backward-py", 5.0)]
    line = 'Caffe2Observer {"type": "NET", "metric": "%s", "unit": "ms", "value": "%s"}'
    assert finished.stdout.splitlines() == [line % pair for pair in expected]


def test_help_names_fastrnns_flags(bench):
    finished = bench("fastrnns", "--help")
    assert finished.status == 0 and re.search("--miniBatch.*--variable-lstms", finished.stdout, re.DOTALL)


def train(model):
    """Four iterations as fastrnns runs them, which gets TorchScript past its optimisations."""
    for _ in range(4):
        for param in model.params:
            param.grad = None
        result = model.forward(*model.inputs)
        model.backward(*model.backward_setup(result, 1))
    return result, [param.grad for param in model.params]


@pytest.mark.parametrize("layers", [1, 2])
@pytest.mark.parametrize("name", ["lstm", "lstm_premul", "lstm_premul_bias", "lstm_multilayer"])
def test_a_creator_equals_nn_lstm_under_one_seed(name, layers):
    (y, state), gradients = train(factory.pytorch_lstm_creator(numLayers=layers, **SIZES))
    state = [half[-1:] for half in state] if name == "lstm_multilayer" else state
    ours = train(getattr(factory, f"{name}_creator")(numLayers=layers, **SIZES))
    torch.testing.assert_close(list(tensors_in(ours)), [y, *state, *gradients])


@pytest.mark.parametrize("layers", [1, 2])
def test_the_simple_creator_gives_the_last_state(layers):
    (_, (h, c)), _ = train(factory.pytorch_lstm_creator(numLayers=layers, **SIZES))
    result, gradients = train(factory.lstm_simple_creator(numLayers=layers, **SIZES))
    torch.testing.assert_close(result, (h[-1], c[-1]))
    assert len(list(tensors_in(gradients))) == 4 * layers


def test_the_varlen_creators_agree_and_lengths_need_no_seed():
    packed = train(factory.varlen_pytorch_lstm_creator(numLayers=2, **SIZES))
    (ys, (hs, cs)), gradients = train(factory.varlen_lstm_creator(numLayers=2, **SIZES))
    joined = torch.nn.utils.rnn.pad_sequence(ys)[:, :, 0], torch.cat(hs, 1), torch.cat(cs, 1)
    torch.testing.assert_close([*joined, *gradients], list(tensors_in(packed)))

    first, second = (factory.varlen_lstm_inputs(inputSize=1, hiddenSize=1, miniBatch=999, device="cpu") for _ in "12")
    assert [len(sequence) for sequence in first[0]] == first[1].tolist() == second[1].tolist()
    assert set(first[1].tolist()) == set(range(30, 100))


def test_the_creators_with_listed_states_run_every_layer():
    plain, spelled = (train(factory.lnlstm_creator(numLayers=2, decompose_layernorm=on, **SIZES)) for on in (0, 1))
    torch.testing.assert_close(plain, spelled, rtol=0.02, atol=0.02)  # they differ by eps
    dropping = factory.dropoutlstm_creator(numLayers=2, **SIZES)
    for ((y, states), gradients), count in (plain, 16), (train(dropping), 8):
        assert y.shape == (10, 3, 6) and [h.shape for h, _ in states] == [(3, 6)] * 2
        assert len(list(tensors_in(gradients))) == count
    assert not torch.equal(*(dropping.forward(*dropping.inputs)[0] for _ in range(2)))


def test_the_floor_the_cnn_and_the_helpers():
    floor = factory.layernorm_pytorch_lstm_creator(**SIZES)
    assert floor.backward is None
    torch.testing.assert_close(floor.forward(*floor.inputs)[1][1].mean(-1), torch.zeros(1, 3))

    def arch():
        return torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten(), torch.nn.Linear(3, 7))

    logits, gradients = train(factory.imagenet_cnn_creator(arch)(**SIZES))
    assert [tensor.shape for tensor in (logits, *gradients)] == [(32, 7), (7, 3), (7,)]

    weights = torch.nn.LSTM(2, 2, 3).all_weights
    assert [tuple(kind.shape) for kind in factory.stack_weights(weights)] == [(3, 8, 2)] * 2 + [(3, 8)] * 2
