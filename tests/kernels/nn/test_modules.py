"""The modules as drop-ins for torch.nn's: arguments, parameters, results and errors."""

import re

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence

import fastrnn_kernels as fk
from fastrnn_kernels._compat.triton import INTERPRETED
from fastrnn_kernels.cells.setup import cached_setup
from tests.kernels.helpers import MODULES, assert_close, flat, inputs_for, run

PAIRS = [(fk.LSTM, nn.LSTM), (fk.GRU, nn.GRU), (fk.RNN, nn.RNN)]


def both(ours, theirs, *args, engine="auto", **kwargs):
    modules = []
    for make, extra in (ours, {"engine": engine}), (theirs, {}):
        torch.manual_seed(7)
        modules.append(make(*args, **kwargs, **extra))
    return modules


@pytest.mark.parametrize(("ours", "theirs"), PAIRS)
@pytest.mark.parametrize("H", [6, 7, 650])
def test_one_seed_gives_the_same_state_dict(ours, theirs, H):
    ours, theirs = both(ours, theirs, 4, H, 2, bidirectional=True, dtype=torch.float64)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    assert repr(ours) == repr(theirs).replace(")", ", engine='auto')") and isinstance(ours, type(theirs))


@pytest.mark.parametrize("engine", ["auto", "torch"])
@pytest.mark.parametrize(
    ("pair", "options"),
    [
        pytest.param(0, {"num_layers": 2, "bidirectional": True, "batch_first": True}, marks=pytest.mark.slow),
        pytest.param(0, {"num_layers": 2, "proj_size": 3, "bidirectional": True}, marks=pytest.mark.slow),
        (1, {"num_layers": 3, "bias": False}),
        (2, {"nonlinearity": "relu", "bidirectional": True}),
        (2, {"batch_first": True}),
    ],
)
@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_the_same_results_as_torch(pair, options, engine):
    ours, theirs = both(*PAIRS[pair], 4, 6, engine=engine, **options)
    x, states = inputs_for(ours, 5, 3)
    unbatched = x[0] if ours.batch_first else x[:, 0], [state[:, 0] for state in states]
    for args, call in ((x, states), {}), ((x,), {}), (unbatched, {}), ((x, states), {"packed": [2, 5, 3]}):
        assert_close(run(ours, *args, **call), run(theirs, *args, **call), 1e-5)


def test_dropout_between_layers_as_in_torch():
    ours, theirs = both(fk.GRU, nn.GRU, 4, 6, 3, dropout=0.5, engine="torch")
    x, _ = inputs_for(ours, 5, 3)
    assert_close(run(ours, x), run(theirs, x), 1e-5)
    assert not torch.allclose(run(ours, x)["y"], run(ours.eval(), x)["y"])


X, STATE = torch.zeros(5, 3, 4), torch.zeros(1, 3, 6)


@pytest.mark.parametrize(("ours", "theirs"), PAIRS)
@pytest.mark.parametrize(
    ("x", "states"),
    [
        (X[:0], None),
        (X[..., :3], None),
        (X[None], None),
        (X.double(), None),
        (X, (STATE[:, :2], STATE)),
        (X, (STATE[0], STATE)),
        (X[:, 0], (STATE, STATE)),
        (X[:, 0], (STATE[0], STATE[0])),
    ],
)
def test_a_mismatched_call_raises_torch_s_error(ours, theirs, x, states):
    ours, theirs = both(ours, theirs, 4, 6)
    hx = states if ours.mode == "LSTM" or states is None else states[0]
    with pytest.raises((RuntimeError, ValueError)) as expected:
        theirs(x, hx)
    with pytest.raises(expected.type, match=re.escape(str(expected.value))):
        ours(x, hx)


@pytest.mark.parametrize("make", [fk.GRU, fk.RNN])
def test_only_an_lstm_takes_proj_size(make):
    with pytest.raises(ValueError, match="proj_size argument is only supported for LSTM"):
        make(4, 6, proj_size=1)
    with pytest.raises(TypeError, match="zone_out"):
        make(4, 6, zone_out=0.1)


@pytest.mark.parametrize(
    ("call", "kind", "cause"),
    [
        ({"hx": STATE}, TypeError, "pair"),
        ({"hx": (STATE, STATE[..., :2])}, RuntimeError, r"hidden\[1\] size \(1, 3, 6\)"),
        ({"hx": (STATE.double(), STATE.double())}, RuntimeError, "state h is torch.float64"),
        ({"hx": (STATE.to("meta"), STATE)}, RuntimeError, "state h is on meta"),
        ({"input": X.to("meta")}, RuntimeError, "input is on meta"),
        ({"lengths": [1, 6, 2]}, ValueError, "5 steps, got 1 to 6"),
        ({"lengths": [1, -1, 2]}, ValueError, "between 0"),
        ({"lengths": [1, 2]}, ValueError, "3 sequences"),
        ({"lengths": [1.5, 2, 2]}, TypeError, "integers"),
        ({"resets": torch.zeros(5, 3)}, TypeError, "bool"),
        ({"resets": torch.zeros(3, 5, dtype=torch.bool)}, ValueError, r"\[5, 3\]"),
        ({"input": pack_sequence([X[:, 0]]), "lengths": [5]}, ValueError, "PackedSequence"),
    ],
)
def test_a_bad_argument_is_named(call, kind, cause):
    with pytest.raises(kind, match=cause):
        fk.LSTM(4, 6)(**{"input": X} | call)


def test_resets_refuse_two_directions():
    with pytest.raises(ValueError, match="one direction"):
        fk.GRU(4, 6, bidirectional=True)(X, resets=torch.zeros(5, 3, dtype=torch.bool))


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("lstm", {"zoneout": 1.5}, "zoneout"),
        ("indrnn", {"dropconnect": -0.1}, "dropconnect"),
        ("gru", {"engine": "cuda"}, "engine"),
        ("lstm", {"forget_bias": 1.0, "bias": False}, "bias=True"),
        ("ln_lstm", {"cell_norm": "none"}, "cell_norm"),
        ("ln_gru", {"eps": -1}, "eps"),
        ("tanh", {"nonlinearity": "gelu"}, "nonlinearity"),
    ],
)
def test_a_bad_setting_is_named(name, options, cause):
    with pytest.raises(ValueError, match=cause):
        MODULES[name](4, 6, **options)


def test_an_empty_batch_gives_empty_results():
    ours, theirs = both(fk.LSTM, nn.LSTM, 4, 6, engine="triton")
    torch.testing.assert_close(ours(X[:, :0]), theirs(X[:, :0]))


@pytest.mark.parametrize("make", [fk.LSTM, fk.LayerNormLSTM])
def test_forget_bias_sets_the_sum_of_the_biases(make):
    module = make(4, 6, 2, forget_bias=1.5)
    module.reset_parameters()
    total = module.bias_ih_l1 + module.bias_hh_l1
    assert (total[6:12] == 1.5).all() and (total[:6].abs() < 1).all() and (total[12:].abs() < 1).all()


def test_the_parameters_of_the_other_cells():
    def shapes(module):
        return {name: tuple(tensor.shape) for name, tensor in module.state_dict().items()}

    usual = {"weight_ih_l0": (24, 4), "weight_hh_l0": (24, 6), "bias_ih_l0": (24,), "bias_hh_l0": (24,)}
    gains = {"gain_ih_l0": (24,), "gain_hh_l0": (24,)}
    assert shapes(fk.LayerNormLSTM(4, 6, cell_norm=None)) == usual | gains
    assert shapes(fk.LayerNormLSTM(4, 6)) == usual | gains | {"gain_c_l0": (6,), "bias_c_l0": (6,)}
    independent = {"weight_ih_l0": (6, 4), "weight_hh_l0": (6,), "gain_ih_l0": (6,)}
    assert shapes(fk.LayerNormIndRNN(4, 6, bias=False)) == independent
    module = fk.LayerNormLSTM(4, 6, 2, bidirectional=True)
    assert (module.gain_c_l1_reverse == 1).all() and not module.bias_c_l1_reverse.any()
    assert sum(map(len, module.all_weights)) == len(module.state_dict()) == 32


@pytest.mark.skipif(INTERPRETED, reason="the interpreter runs the kernels on a CPU")
def test_cpu_tensors_run_in_torch_and_explain_says_why():
    assert fk.explain(fk.LSTM(4, 6), X).backend == "torch" and "cpu" in fk.explain(fk.LSTM(4, 6), X).reason
    assert fk.explain(fk.LSTM(4, 6), X, lengths=[1, 2, 3]).backend == "torch-loop"
    with pytest.raises(RuntimeError, match=r"cannot serve this call.*GPU"):
        fk.LSTM(4, 6, engine="triton")(X)


@pytest.mark.skipif(not INTERPRETED, reason="needs TRITON_INTERPRET=1")
def test_explain_names_the_interpreter_and_each_fallback():
    backend, reason = fk.explain(fk.LSTM(4, 6), X)
    assert backend.startswith("triton") and "interpreter" in reason
    assert fk.explain(fk.LSTM(4, 6).double(), X.double()) == ("torch", "the kernels have no torch.float64")


def test_haste_s_positional_batch_first_is_refused():
    with pytest.raises(TypeError, match="batch_first by name"):
        fk.LayerNormLSTM(4, 6, True)


def test_repr_shows_a_form_that_is_not_the_default():
    assert repr(fk.LayerNormLSTM(4, 6)) == "LayerNormLSTM(4, 6)"
    assert repr(nn.utils.skip_init(fk.LayerNormLSTM, 4, 6, cell_norm=None)) == "LayerNormLSTM(4, 6, cell_norm=None)"


@pytest.mark.parametrize(
    "change",
    [
        {"eps": 0.5},
        {"zoneout": 0.3},
        {"dropout": 0.9},
        {"dropconnect": 0.5},
        {"cell_norm": "output"},
        {"return_state_sequence": True},
        {"num_layers": 1},
        {"training": False},
    ],
    ids=str,
)
def test_a_setting_that_is_assigned_after_a_call_counts_in_the_next(change):
    def results():
        torch.manual_seed(0)
        return [result.tolist() for result in flat(module(x)).values()]

    module, x = fk.LayerNormLSTM(3, 4, 2, dropout=0.3, engine="torch"), torch.randn(5, 2, 3)
    before = results()
    vars(module).update(change)
    after = results()
    cached_setup.cache_clear()
    assert before != after == results()
