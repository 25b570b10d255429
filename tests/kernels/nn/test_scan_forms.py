"""The forms in which people write their loops: torch's layers on one step, and no input, output, state or batch."""

import copy

import pytest
import torch
from torch import nn

import fastrnn_kernels as fk
from tests.kernels.helpers import assert_close
from tests.kernels.scan_helpers import assert_is_the_loop, run_scan, train

pytestmark = pytest.mark.filterwarnings("error:fastrnn_kernels runs")
T, B, I, H = 3, 2, 5, 4


class Agent(nn.Module):
    """The loop of CleanRL's PPO: the layer gets a sequence of one step, and a state that ends with its episode."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, step, state):
        x, done = step
        self.layer.flatten_parameters()
        kept = (1.0 - done).view(1, -1, 1)
        state = (kept * state[0], kept * state[1]) if isinstance(state, tuple) else kept * state
        return self.layer(x.unsqueeze(int(self.layer.batch_first)), state)


def agent_case(layer, device, dtype):
    rows = layer.num_layers * (1 + layer.bidirectional)
    h, c = (torch.randn(rows, B, width, device=device, dtype=dtype) for width in (layer.proj_size or H, H))
    xs = torch.randn(T, B, I).to(h), torch.tensor([[0.0, 0], [1, 0], [0, 1]]).to(h)
    return Agent(layer).to(device, dtype), xs, (h, c) if layer.mode == "LSTM" else h


LAYERS = {
    "lstm": lambda: nn.LSTM(I, H),
    "converted": lambda: fk.convert(nn.LSTM(I, H, 2)),
    "two layers": lambda: nn.LSTM(I, H, 2, batch_first=True),
    "gru": lambda: nn.GRU(I, H, 2, bias=False),
    "projection": lambda: nn.LSTM(I, H, proj_size=3),
    "two directions": lambda: nn.RNN(I, H, 2, bidirectional=True),
    "relu": lambda: nn.RNN(I, H, nonlinearity="relu"),
    "our gru": lambda: fk.GRU(I, H),
}


@pytest.mark.parametrize("name", [pytest.param(x, marks=[pytest.mark.slow] * (n > 1)) for n, x in enumerate(LAYERS)])
def test_a_layer_that_is_called_on_one_step_reaches_the_kernels(name, fused):
    cell, xs, state = agent_case(LAYERS[name](), **fused)
    assert_is_the_loop(cell, xs, state)
    with fk.record_routes() as routes:
        fk.scan(cell, xs, state)
    assert [len(route.parts) for route in routes] == [cell.layer.num_layers] or cell.layer.bidirectional


def test_a_replaced_weight_of_such_a_layer_is_used(fused):
    cell, xs, state = agent_case(nn.GRU(I, H), **fused)
    run_scan(cell, xs, state)
    cell.layer.weight_hh_l0 = nn.Parameter(torch.randn_like(cell.layer.weight_hh_l0))
    assert_is_the_loop(cell, xs, state)


def test_a_layer_that_is_called_on_several_steps_says_so(fused):
    layer, xs = nn.GRU(I, H).to(**fused), torch.randn(T, 2, B, I, **fused)
    assert "sequence of one step" in fk.explain(fk.Scan(layer), xs, torch.zeros(1, B, H, **fused)).reason


def assert_is(expected, found, fused):
    torch.testing.assert_close(found, expected, **({"rtol": 1e-4, "atol": 1e-5} if fused["dtype"].itemsize < 8 else {}))


@pytest.mark.parametrize("engine", ["torch", "triton", "graph"])
def test_no_input_and_no_output(engine, fused):
    def cell(x, h):
        assert x is None
        return None, h.cos()

    h = torch.randn(B, H, **fused, requires_grad=True)
    ys, last = fk.Scan(cell, engine=engine)(None, h, steps=T)
    expected = h.cos().cos().cos()
    assert ys is None
    assert_is([expected, *torch.autograd.grad(expected.sum(), h)], [last, *torch.autograd.grad(last.sum(), h)], fused)


def test_a_state_that_the_step_ignores_still_passes_through_an_empty_sequence(fused):
    xs, h = torch.randn(T, B, H, **fused), torch.randn(B, H, **fused, requires_grad=True)
    _, last = fk.scan(lambda x, h: x.tanh(), xs, h, lengths=[T, 0], engine="triton")
    assert torch.autograd.grad(last.sum(), h)[0].tolist() == [[0] * H, [1] * H]


def test_no_input_with_lengths(fused):
    layer, h = fk.Scan(lambda _, h: 2 * h, batch_first=True, engine="triton"), torch.ones(B, 1, **fused)
    ys, last = layer(None, h, [3, 1], steps=T)
    assert ys[..., 0].tolist() == [[2, 4, 8], [2, 0, 0]] and last.tolist() == [[8], [2]]
    assert fk.explain(layer, None, h, steps=T).backend.startswith("triton")


@pytest.mark.parametrize("lengths", [None, [2, 0]])
def test_no_state(lengths, fused):
    net, xs = nn.Sequential(nn.Linear(I, H), nn.Tanh(), nn.Linear(H, 3)).to(**fused), torch.randn(T, B, I, **fused)
    assert_close(*(train(net, xs, None, engine, lengths=lengths) for engine in ("triton", "torch")), 1e-5)
    ys, state = fk.scan(net, xs)
    assert_is(net(xs), ys, fused)
    assert state is None and "no recurrence" in fk.explain(fk.Scan(net), xs).reason


@pytest.mark.parametrize("engine", ["torch", "auto"])
def test_no_steps(engine, fused, monkeypatch):
    cell, (xs, dones), state = agent_case(nn.LSTM(I, H), **fused)
    monkeypatch.setattr(nn.RNNBase, "flatten_parameters", lambda self: self.weight_hh_l0.data_ptr())  # as on a GPU
    ys, last = fk.scan(cell, (xs[:0], dones[:0]), state, engine=engine)
    assert (ys.shape, ys.dtype, ys.device) == ((0, 1, B, H), xs.dtype, xs.device)
    assert last[0] is state[0] and last[1] is state[1]


def test_no_steps_have_no_side_effects():
    norm, log = nn.BatchNorm1d(I), []
    before = copy.deepcopy(norm.state_dict())
    assert fk.scan(norm, torch.randn(0, B, I), lengths=[0, 0])[0].shape == (0, B, I)
    torch.testing.assert_close(norm.state_dict(), before)
    with pytest.raises(RuntimeError, match=r"with no steps, .* changes a container"):
        fk.scan(lambda x: log.append(x) or x, torch.randn(0, B, I))
    assert not log


def test_a_time_grid_reaches_the_kernels(fused):
    times, h = torch.linspace(0, 1, T, **fused), torch.randn(B, H, **fused)
    assert_is_the_loop(lambda t, h: h + 0.1 * (t - h).sin(), times, h)


def test_states_without_a_batch_and_of_integers_and_booleans(fused):
    def cell(x, state):
        h, count, fired, nothing = state
        h = (h * 0.5 + x.mean(0) / (count + 1)).tanh()
        return (h, count, None), (h, count + 1, fired | (h > 0), nothing)

    xs, h = torch.randn(T, B, H, **fused), torch.randn(H, **fused)
    state = h, torch.tensor(0, device=h.device), h > 9, None
    assert_close(*(train(cell, xs, state, engine) for engine in ("auto", "torch")), 1e-5)
    assert fk.scan(cell, xs, state)[1][1::2] == (T, None)


def test_a_state_that_becomes_an_integer_is_not_truncated_before_the_first_step(fused):
    h = torch.full((B, H), 0.7, **fused)
    _, last = fk.scan(lambda _, h: (10.5 * h).long(), None, h, steps=1)
    assert (last == 7).all()


def test_a_state_of_one_row_is_not_taken_for_the_batch(fused):
    def cell(x, state):
        return state[0] + x, state[1] * 0.5 + state[0].mean(0)

    xs, state = torch.randn(T, B, H, **fused), (torch.randn(B, H, **fused), torch.randn(1, H, **fused))
    assert_close(*(train(cell, xs, state, engine) for engine in ("auto", "torch")), 1e-5)


@pytest.mark.slow
def test_the_forms_under_torch_compile(fused):
    def run(xs, h):
        ys, h = fk.scan(lambda _, h: (None, h.cos()), None, h, steps=T)
        return ys, h, fk.scan(torch.tanh, xs), fk.scan(lambda x, h: h + x, xs[:0], h)

    xs, h = torch.randn(T, B, H, **fused), torch.randn(B, H, **fused)
    assert_is(run(xs, h), torch.compile(run, backend="aot_eager")(xs, h), fused)
