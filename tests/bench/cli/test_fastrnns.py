"""`bench fastrnns` keeps fastrnns's flags, defaults and output."""

import json
import re

import pytest

import fastrnn_bench as fb
from fastrnn_bench.measure.manager.process import Worker
from fastrnn_bench.measure.messages import Reply
from fastrnn_bench.models import requirements
from fastrnn_bench.results.schema import NO_BACKWARD
from fastrnn_bench.results.stats import Outcome
from tests.bench.helpers import needs_torchscript, timed


@needs_torchscript
def test_the_json_is_all_that_stdout_holds(bench, in_process):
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
def measured_tasks(monkeypatch):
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
    monkeypatch.setattr(requirements.importlib.util, "find_spec", lambda name: True)  # torchvision may be missing
    return tasks


@needs_torchscript
def test_the_defaults_and_the_order_of_the_groups(bench, measured_tasks):
    finished = bench("fastrnns", "--device", "cpu", "--variable_lstms", "--numLayers", 2, "--print-json")
    printed = json.loads(finished.stdout)
    assert list(printed) == [group + end for group in ("vl_lstm", "lstm", "resnet") for end in ("", "-backward")]
    assert list(printed["vl_lstm"]) == ["vl_cudnn", "vl_jit", "vl_py"] and len(printed["resnet"]) == 4
    assert list(printed["lstm"]) == ["cudnn", "aten", "jit", "jit_premul_bias", "jit_simple", "jit_multilayer", "py"]
    assert finished.status == 1 and "jit_premul (wrong): planted" in finished.stderr and "slow" in finished.stderr
    assert {(task.warmup, task.nloops, task.launch) for task in measured_tasks} == {(10, 100, "eager")}
    assert {(task.case.seq_len, task.case.batch, task.case.layers) for task in measured_tasks} == {
        (100, 64, 2),
        (1, 32, 1),
    }


@needs_torchscript
def test_the_table(bench, measured_tasks):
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
    assert measured_tasks[0].case.jit == (
        ("fuser", "old"),
        ("cuda_pointwise_loop_level", 3),
        ("cuda_pointwise_block_count", 4),
    )


def test_pep_has_a_line_for_each_iteration(bench, measured_tasks):
    finished = bench("fastrnns", "--device", "cpu", "--group", "cnns", "--cnns", "py", "--print-json", "pep")
    expected = [("resnet-py", 2.0), ("resnet-py", 2.5), ("resnet-backward-py", 4.0), ("resnet-backward-py", 5.0)]
    line = 'Caffe2Observer {"type": "NET", "metric": "%s", "unit": "ms", "value": "%s"}'
    assert finished.stdout.splitlines() == [line % pair for pair in expected]


def test_help_names_fastrnns_flags(bench):
    finished = bench("fastrnns", "--help")
    assert finished.status == 0 and re.search("--miniBatch.*--variable-lstms", finished.stdout, re.DOTALL)
