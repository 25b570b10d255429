"""The throughput columns."""

from dataclasses import replace

import pandas as pd
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import fastrnn_bench as fb
from fastrnn_bench.measure.worker.harness import ModelHarness
from fastrnn_bench.models import registry
from fastrnn_bench.results.stats import Outcome
from tests.bench.helpers import task, timed
from tests.bench.results.helpers import row, write_run

COLUMNS = ["tokens_per_s", "us_per_step", "tflops"]


def test_throughput_is_written_and_an_older_run_gets_it_when_loaded():
    run = write_run("run", [(row("cudnn"), timed(2.0))])
    expected = [100 * 64 / 2e-3, 20, 3 * 2 * 100 * 64 * 4 * 512 * (512 + 512) / 2e-3 / 1e12]
    written = pd.read_csv(run / "results.csv")
    assert list(written.loc[0, COLUMNS]) == pytest.approx(expected, rel=1e-5)
    written.drop(columns=COLUMNS).to_csv("older.csv", index=False)
    assert list(fb.load_results("older.csv").loc[0, COLUMNS]) == pytest.approx(expected)


def test_what_is_not_known_is_left_empty():
    outcomes = [
        (row("unchecked"), replace(timed(2.0), rel_error=None)),
        (row("vl_cudnn", group="varlen"), timed(2.0)),
        (row("resnet18", group="cnn"), timed(2.0)),
        (row("failed"), Outcome(status="failed")),
    ]
    assert list(fb.load_results(write_run("run", outcomes))[COLUMNS].count(axis=1)) == [2, 2, 0, 0]


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("cudnn", {"proj_size": 2}),
        ("cudnn", {"input_grad": False}),
        *((name, {}) for name in ("cudnn", "gru_cudnn", "rnn_tanh_cudnn", "indrnn_triton")),
        *((name, {}) for name in ("triton_layernorm", "gru_triton_layernorm")),
    ],
)
@pytest.mark.parametrize("phase", ["forward", "train"])
def test_the_flops_are_those_that_torch_counts_in_the_reference_loop(name, changes, phase):
    model, planned = registry.models()[name], task(name, phase, layers=2, bidirectional=True, **changes)
    problem = model.workload.make_problem(replace(planned.case, state_grad=True))
    harness = ModelHarness(model.workload.reference(problem), problem, precision=None, autograd=True)
    with FlopCounterMode(display=False) as counter, torch.enable_grad():
        harness.iterate(planned.backward)

    measured = row(**planned.columns, group=model.group, baseline=model.workload.baseline)
    tflops = fb.load_results(write_run("run", [(measured, timed(1.0))]))["tflops"][0]
    assert tflops * 1e9 == pytest.approx(counter.get_total_flops())
