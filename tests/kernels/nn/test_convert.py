"""`convert` and `revert`: a converted model computes what it did before, or a warning says what to do."""

import copy
import functools
import pickle

import pytest
import torch
from torch import nn

import fastrnn_kernels as fk
from tests.kernels.helpers import assert_close, flat, run

pytestmark = pytest.mark.filterwarnings("error:(convert|revert) leaves")
X = torch.randn(2, 3, 4)


class Orthogonal(nn.LSTM):
    def __init__(self, width):
        super().__init__(4, width)

    def reset_parameters(self):
        super().reset_parameters()
        nn.init.orthogonal_(self.weight_hh_l0)


class OwnForward(nn.LSTM):
    def forward(self, x):
        return super().forward(2 * x)


class OwnPermutation(nn.GRU):
    def permute_hidden(self, hx, permutation):
        return 2 * hx


class OwnZoneout(nn.GRU):
    zoneout = 0.5


def with_replaced_forward(module):
    module.forward = functools.partial(module.forward)
    return module


def test_convert_keeps_parameters_sharing_modes_and_hooks():
    shared, calls = nn.GRU(4, 6), []
    weight_normed = nn.utils.parametrizations.weight_norm(nn.LSTM(4, 6), "weight_hh_l0")
    inner = nn.Sequential(nn.RNN(4, 6, nonlinearity="relu").eval(), shared, weight_normed)
    model = nn.ModuleDict({"shared": shared, "inner": inner})
    hook = shared.register_forward_hook(lambda *args: calls.append(args[0]))
    x = torch.randn(2, 3, 4)
    parameters, keys, before = list(model.parameters()), list(model.state_dict()), [flat(rnn(x)) for rnn in inner]

    assert fk.convert(model) is model
    assert all(isinstance(rnn, kind) for rnn, kind in zip(inner, (fk.RNN, fk.GRU, fk.LSTM), strict=True))
    assert model["shared"] is inner[1] and [rnn.training for rnn in inner] == [False, True, True]
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True)) and list(model.state_dict()) == keys
    torch.testing.assert_close([flat(rnn(x)) for rnn in inner], before)
    hook.remove()
    shared(x)
    assert calls == [shared, shared]


def test_convert_of_a_bare_module_leaves_it_to_compare_with():
    theirs = nn.LSTM(4, 6)
    ours = fk.convert(theirs)
    assert (type(ours), type(theirs)) == (fk.LSTM, nn.LSTM) and ours.weight_hh_l0 is theirs.weight_hh_l0


def test_convert_sets_the_engine_and_print_shows_it():
    model = nn.Sequential(nn.GRU(4, 6), fk.LSTM(4, 6, engine="torch"))
    assert "engine" not in repr(model[0])
    assert [repr(each) for each in fk.convert(model)] == ["GRU(4, 6, engine='auto')", "LSTM(4, 6, engine='torch')"]
    assert [each.engine for each in fk.convert(model, engine="triton")] == ["triton", "triton"]
    untouched = nn.Sequential(nn.GRU(4, 6))
    with pytest.raises(ValueError, match="engine must be one of"):
        fk.convert(untouched, engine="cuda")
    assert type(untouched[0]) is nn.GRU


def test_a_subclass_that_keeps_forward_runs_in_the_kernels(device):
    theirs = Orthogonal(16).to(device)
    ours, x = fk.convert(theirs, engine="triton"), X.to(device)
    assert isinstance(ours, Orthogonal) and fk.explain(ours, x).backend.startswith("triton")
    assert_close(run(ours, x), run(theirs, x), 1e-5)


def test_a_converted_subclass_keeps_its_methods_and_can_be_copied_and_reverted():
    ours = fk.convert(Orthogonal(6), engine="torch")
    ours.reset_parameters()
    torch.testing.assert_close(ours.weight_hh_l0.T @ ours.weight_hh_l0, torch.eye(6))
    for twin in copy.deepcopy(ours), pickle.loads(pickle.dumps(ours)):
        assert type(twin) is type(ours) and twin.engine == "torch"
        torch.testing.assert_close(twin(X), ours(X))
    assert type(fk.revert(ours)) is Orthogonal


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: OwnForward(4, 6), "OwnForward overrides forward"),
        (lambda: OwnPermutation(4, 6), "overrides permute_hidden"),
        (lambda: OwnZoneout(4, 6), "has its own zoneout"),
        (lambda: with_replaced_forward(nn.LSTM(4, 6)), "Convert the model before"),
        (lambda: with_replaced_forward(nn.GRU(4, 6)), "Convert the model before"),
        (lambda: nn.LSTMCell(4, 6), "fastrnn_kernels.scan"),
        (lambda: nn.GRUCell(4, 6), "fastrnn_kernels.scan"),
    ],
)
def test_convert_names_what_it_leaves_and_converts_the_rest(make, cause):
    model = nn.ModuleDict({"odd": make(), "plain": nn.GRU(4, 6)})
    kind = type(model["odd"])
    with pytest.warns(UserWarning, match=f"leaves odd unchanged.*{cause}"):
        fk.convert(model)
    assert (type(model["odd"]), type(model["plain"])) == (kind, fk.GRU)


def test_revert_restores_torch_s_classes_around_the_same_parameters():
    weight_normed = nn.utils.parametrizations.weight_norm(nn.LSTM(4, 6), "weight_hh_l0")
    model = nn.Sequential(nn.RNN(4, 6, nonlinearity="relu"), nn.GRU(4, 6), weight_normed)
    parameters, text, before = list(model.parameters()), repr(model), [flat(rnn(X)) for rnn in model]
    assert fk.revert(fk.convert(model, engine="torch")) is model
    assert [nn.utils.parametrize.type_before_parametrizations(rnn) for rnn in model] == [nn.RNN, nn.GRU, nn.LSTM]
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True)) and repr(model) == text
    torch.testing.assert_close([flat(rnn(X)) for rnn in model], before, rtol=0, atol=0)
    assert [rnn.engine for rnn in fk.convert(model)] == ["auto"] * 3


def test_revert_of_a_module_that_was_built_as_ours_needs_nothing_of_ours():
    ours = fk.LSTM(4, 6, forget_bias=1.0)
    theirs = fk.revert(ours)
    assert (type(ours), type(theirs)) == (fk.LSTM, nn.LSTM) and b"fastrnn" not in pickle.dumps(theirs)
    torch.testing.assert_close(theirs(X), ours(X))


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: fk.LayerNormLSTM(4, 6), "torch has no LayerNormLSTM"),
        (lambda: fk.GRU(4, 6, zoneout=0.1), "zoneout"),
        (lambda: with_replaced_forward(fk.GRU(4, 6)), "Remove those hooks"),
    ],
)
def test_revert_leaves_what_torch_cannot_compute(make, cause):
    module = make()
    with pytest.warns(UserWarning, match=cause):
        assert fk.revert(module) is module and "fastrnn_kernels" in type(module).__module__


@pytest.mark.filterwarnings("error")
def test_a_cell_in_a_scan_needs_no_warning():
    model = fk.convert(nn.ModuleList([fk.Scan(nn.GRUCell(2, 2)), nn.GRU(2, 2)]))
    assert [type(module) for module in (model[0].cell, model[1])] == [nn.GRUCell, fk.GRU]
