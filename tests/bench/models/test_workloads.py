"""The seeded tensors of the workloads, and their caveats."""

import torch

from fastrnn_bench.models.workloads import cells
from fastrnn_bench.models.workloads.cells import LSTM
from tests.bench.helpers import task


def test_the_seed_alone_decides_the_tensors():
    first, again, other = (LSTM.make_problem(task("py", seed=seed).case) for seed in (1, 1, 2))
    for pick in (lambda p: p.inputs[0], lambda p: p.weights["bias_hh_l0"], lambda p: p.grad_output):
        assert torch.equal(pick(first), pick(again))
        assert not torch.equal(pick(first), pick(other))


def test_lengths_are_seeded_and_span_30_to_99_percent():
    def lengths(**changes):
        return cells.LSTM_VARLEN.make_problem(task("", input_size=1, hidden_size=1, batch=2000, **changes).case).lengths

    assert set(lengths(seq_len=100).tolist()) == set(range(30, 100))
    assert set(lengths(seq_len=8).tolist()) == set(range(3, 8))
    assert set(lengths(seq_len=1).tolist()) == {1}
    assert torch.equal(lengths(), lengths()) and not torch.equal(lengths(), lengths(seed=1))


def test_dropout_is_marked_only_where_it_drops_nothing():
    one, two = task("").case, task("", layers=2).case
    workload = cells.LSTM_DROPOUT
    assert (workload.caveat_at(one), workload.baseline_at(one)) == ("drops nothing at one layer", "")
    assert (workload.caveat_at(two), workload.baseline_at(two)) == ("", "cudnn_dropout")
