"""proj_size and return_state_sequence, through the kernels."""

import pytest
import torch
from torch.nn.utils.rnn import pack_padded_sequence

import fastrnn_kernels as fk
from tests.kernels.helpers import as_state, assert_close, assert_right, build, inputs_for, run


@pytest.mark.filterwarnings("ignore:LSTM with projections is not supported with oneDNN")
def test_a_projection_is_torch_s(device):
    options = {"num_layers": 2, "bidirectional": True, "proj_size": 7}
    module, theirs = build("lstm", 5, 19, device, **options), torch.nn.LSTM(5, 19, device=device, **options).double()
    theirs.load_state_dict(module.state_dict())
    x, states = inputs_for(module, 3, 2)
    assert fk.explain(module, x).backend.startswith("triton")
    assert_close(run(module, x, states), run(theirs, x, states), 2e-5)


def test_a_projection_with_zoneout_lengths_and_resets(device):
    module = build("lstm", 5, 19, device, proj_size=7, zoneout=0.25)
    call = {"lengths": torch.tensor([3, 1]), "resets": torch.tensor([[0, 0], [1, 0], [0, 0]]).bool()}
    assert_right(module, *inputs_for(module, 3, 2), **call)


@pytest.mark.parametrize("name", ["lstm", "gru"])
def test_the_state_sequence_holds_the_last_state_of_every_prefix(name):
    module = build(name, 5, 6, "cpu", num_layers=2, engine="auto" if name == "gru" else "torch")
    x, states = inputs_for(module, 3, 2)
    with torch.no_grad():
        lasts = [torch.stack(as_list(module(x[: t + 1], as_state(states))[1])) for t in range(3)]
        module.return_state_sequence = True
        sequences = torch.stack(as_list(module(x, as_state(states))[1]))
    torch.testing.assert_close(sequences, torch.stack(lasts, 2))


def test_the_state_sequence_has_its_gradient(device):
    options = {"num_layers": 2, "bidirectional": True, "batch_first": True, "return_state_sequence": True}
    module = build("ln_lstm", 5, 12, device, **options)
    x, states = inputs_for(module, 3, 2)
    assert run(module, x, states)["c"].shape == (4, 2, 3, 12)
    assert_right(module, x, states, lengths=torch.tensor([2, 3]))


def test_the_state_sequence_follows_the_input_s_layout():
    module, x = fk.GRU(5, 6, return_state_sequence=True, engine="torch"), torch.randn(3, 2, 5)
    padded = module(x, lengths=[1, 3])[1]
    torch.testing.assert_close(module(pack_padded_sequence(x, [1, 3], enforce_sorted=False))[1], padded)
    torch.testing.assert_close(module(x[:, 1])[1], padded[:, :, 1])
    assert not padded[:, 1:, 0].any()


def as_list(state):
    return list(state) if isinstance(state, tuple) else [state]
