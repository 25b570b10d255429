"""A cell that can tell its first steps, or the call's own tensors, from what its capture saw. And torch's modes."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import fastrnn_kernels as fk

T, B, H = 3, 2, 4


@pytest.fixture
def tensors(device):
    torch.manual_seed(0)
    return [torch.randn(shape, device=device, requires_grad=True) for shape in [(T, B, H), (B, H), (H, H)]]


def plain_loop(cell, xs, state):
    ys = []
    for x in xs:
        y, state = cell(x, state)
        ys.append(y)
    return torch.stack(ys), state


def twice(h):
    return h, h


def assert_is_the_loop(cell, xs, state, leaves, scan=fk.scan, tolerance=1e-4, **options):
    def observe(ys, last):
        return ys, last, torch.autograd.grad(ys.float().square().sum(), leaves, allow_unused=True)

    expected = fk.scan(cell, xs, state, engine="torch", **options) if options else plain_loop(cell, xs, state)
    assert_close(observe(*scan(cell, xs, state, **options)), observe(*expected), rtol=tolerance, atol=tolerance)


def in_kernels(*arguments, **options):
    return fk.scan(*arguments, engine="triton", **options)


def fire(x, spikes):
    potential = spikes * 0.5 + x
    return potential, (potential > 0).bfloat16()


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("lengths", [None, [3, 1], [0, 2]])
def test_a_state_that_becomes_narrower(lengths, reverse, tensors):
    xs, h0, _ = tensors
    resets = torch.tensor([[0, 0], [1, 0], [0, 0]], dtype=torch.bool) if lengths else None
    assert_is_the_loop(fire, xs, h0, [xs], in_kernels, lengths=lengths, resets=resets, reverse=reverse)


@pytest.mark.parametrize("steps", [1, 3])
def test_a_state_that_changes_its_dtype_under_torch_compile(steps, tensors):
    xs, h0, _ = tensors
    assert_is_the_loop(fire, xs[:steps], h0, [xs, h0], torch.compile(in_kernels, backend="aot_eager", fullgraph=True))


def test_a_first_state_that_the_later_dtype_cannot_hold(tensors):
    xs, h0, _ = tensors
    assert_is_the_loop(lambda x, s: twice((s * 1e-6 + x).half()), xs, h0.detach() * 1e6, [xs], in_kernels, 1e-2)


def test_the_first_step_sees_the_first_state_s_dtype(tensors):
    xs, h0, _ = tensors
    assert_is_the_loop(lambda x, s: twice(s * 0.5 + x.type_as(s)), xs, (h0 * 3).long(), [xs], in_kernels)


def test_autocast_leaves_the_first_state_as_it_is_in_an_output(tensors, device):
    (xs, h0, _), rnn = tensors, nn.RNNCell(H, H, device=device)
    with torch.autocast(xs.device.type, torch.float16):
        ys, _ = in_kernels(lambda x, h: (h, rnn(x, h)), xs, h0)
    assert ys.dtype == torch.float32
    assert torch.equal(ys[0], h0)


def test_a_first_state_that_autocast_only_casts_costs_no_step_in_python(tensors, device):
    (xs, h0, _), rnn = tensors, nn.RNNCell(H, H, device=device)
    with torch.autocast(xs.device.type, torch.float16):
        assert "Cat" not in in_kernels(rnn, xs, h0)[0].grad_fn.name()


def test_a_cell_may_know_its_first_state(tensors):
    xs, h0, w = tensors
    assert_is_the_loop(lambda x, h: twice((x if h is h0 else x + h @ w).tanh()), xs, h0, [xs, w], in_kernels)


@pytest.mark.filterwarnings("ignore:fastrnn_kernels runs this cell as a Python loop")
@pytest.mark.parametrize(
    "ask",
    [
        lambda x, h: h.requires_grad,
        lambda x, h: x.requires_grad,
        lambda x, h: h.is_leaf,
        lambda x, h: x.is_contiguous(),
        lambda x, h: isinstance(h, nn.Parameter),
    ],
)
def test_a_cell_that_asks_about_its_arguments_gets_the_loop_s_answer(ask, tensors):
    xs, h0, w = tensors

    def cell(x, h):
        return twice((x + h @ w).tanh() * (2 if ask(x, h) else 1))

    assert_is_the_loop(cell, xs, h0 * 1, [w])
    assert_is_the_loop(cell, xs.detach().mT.contiguous().mT, h0.detach(), [w])
    assert_is_the_loop(cell, xs, nn.Parameter(h0), [w])


def test_a_dict_state_keeps_the_order_that_the_cell_gives_it(tensors):
    xs, h0, w = tensors

    def cell(x, state):
        h = (x + torch.cat(list(state.values()), -1) @ torch.cat([w, -w])).tanh()
        return h, {"b": state["a"], "a": h}

    with pytest.warns(UserWarning, match="order of keys"):
        assert_is_the_loop(cell, xs, {"a": h0, "b": 2 * h0}, [w])


def test_a_write_to_what_is_a_copy_in_the_loop(tensors):
    xs, h0, w = tensors

    def cell(x, h):
        scaled = x * w[0]
        total = scaled.contiguous()
        total += h
        return scaled, total

    assert_is_the_loop(cell, xs, h0, [w], in_kernels)
    with pytest.warns(UserWarning, match="strides"):
        assert_is_the_loop(cell, xs.mT.contiguous().mT, h0, [w])


@pytest.mark.filterwarnings("ignore:.*torch.jit.script", "ignore:fastrnn_kernels runs this cell as a Python loop")
@pytest.mark.parametrize(
    "step",
    [
        lambda x, h, w: h - 0.1 * torch.func.grad(lambda z: (z @ w - x).square().sum())(h),
        lambda x, h, w: torch.func.jvp(lambda z: (z @ w).tanh(), (h,), (x,))[1],
        lambda x, h, w: torch.vmap(lambda row: row.as_strided((H,), (1,)) * 1)(h * x),
    ],
    ids=["grad", "jvp", "vmap"],
)
def test_a_refused_transform_is_not_left_open(step, tensors):
    xs, h0, w = tensors
    with fk.record_routes() as routes:
        assert_is_the_loop(lambda x, h: twice(step(x, h, w)), xs, h0, [xs])
    assert [route.backend for route in routes] == ["torch-loop"]
    assert checkpoint(torch.tanh, w, use_reentrant=False).requires_grad
    assert_is_the_loop(lambda x, h: twice(x + h / 2), xs, h0, [xs], in_kernels)


def test_a_cell_may_enable_gradients(tensors):
    xs, h0, w = tensors

    def cell(x, h):
        with torch.enable_grad():
            return (x + h @ w).tanh()

    with torch.no_grad(), pytest.warns(UserWarning, match="enables gradients"):
        assert fk.scan(cell, xs, h0)[1].requires_grad


@pytest.mark.parametrize(
    "mode",
    [
        lambda: torch.autograd.graph.disable_saved_tensors_hooks("disabled"),
        lambda: torch.compiler.set_stance("fail_on_recompile"),
        lambda: torch.compiler.set_stance("aot_eager_then_compile"),
    ],
    ids=["no hooks", "fail_on_recompile", "aot_eager_then_compile"],
)
def test_a_first_call_fuses_in_any_mode(mode, tensors):
    xs, h0, _ = tensors

    class Cell:
        def __call__(self, x, h):
            return twice(x + h.sin())

    with mode():
        for _ in range(2):
            assert_is_the_loop(Cell(), xs, h0, [xs], in_kernels)


def test_a_cell_of_torch_needs_a_first_state():
    with pytest.raises(TypeError, match="LSTMCell needs a first state"):
        fk.scan(nn.LSTMCell(H, H), torch.zeros(T, B, H))
