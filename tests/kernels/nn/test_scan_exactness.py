"""Cells for which running all steps at once, or in fp32, could give something other than the loop gives."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fastrnn_kernels as fk
from fastrnn_kernels.nn import scan_route

T, B, H = 3, 3, 4


@pytest.fixture
def draw(fused):
    return lambda *shape: torch.randn(shape, device=fused["device"]).requires_grad_()


def assert_is_the_loop(cell, xs, state, leaves, loss=lambda ys, last: ys.sum(), **options):
    """A gradient that is None in the loop must be None, and NaN equals nothing."""
    results = []
    for engine in "triton", "torch":
        ys, last = fk.scan(cell, xs, state, engine=engine, **options)
        results.append((ys, last, torch.autograd.grad(loss(ys, last), leaves, allow_unused=True)))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    "feature",
    [
        lambda start, end: (end - start).float(),
        lambda start, end: end > start,
        lambda start, end: start.sin().float(),
        lambda start, end: (start @ start.new_ones(1, H) - end @ end.new_ones(1, H)).float(),
    ],
    ids=["difference", "comparison", "phase", "products"],
)
def test_time_stamps_in_float64_keep_their_precision(feature, draw):
    start, state = 1.7e9 + draw(T, B, 1).detach().double(), draw(B, H)
    assert_is_the_loop(lambda x, h: h * feature(*x), (start, start + 0.5), state, [state])


@pytest.mark.parametrize("steps", [1, T])
def test_a_context_that_is_joined_to_the_state_is_read_at_every_step(steps, draw):
    def cell(x, h):
        gate, candidate = F.linear(torch.cat([x, h, context], 1), weight).chunk(2, 1)
        return gate.sigmoid() * candidate.tanh()

    context, weight, xs, state = draw(B, 3), draw(2 * H, 2 * H + 3), draw(steps, B, H), draw(B, H)
    assert_is_the_loop(cell, xs, state, [context, weight, xs, state])


def test_a_marker_in_a_16_bit_input_is_found(draw):
    state = draw(B, H)
    xs = torch.full((T, B, 1), -999.0, dtype=torch.bfloat16, device=state.device)
    assert_is_the_loop(lambda x, h: torch.where(x == -999, h, -h), xs, state, [state])


@pytest.mark.parametrize(("dtype", "marker"), [(torch.bfloat16, -1e4), (torch.float16, 0.1), (torch.bfloat16, 0.1)])
def test_a_number_is_rounded_to_the_16_bit_state_that_it_meets(dtype, marker, draw):
    def cell(x, state):
        given, filled, scaled = state
        found = [compare(s, marker) for s in state for compare in (torch.eq, torch.le, torch.ge)]
        found += [given != marker, given < marker, given > marker, given == tensor, given == filled]
        found += [torch.full_like(given, marker) < scaled, given.clamp(marker, marker) == given]
        found += [given.where(x < 0, marker) == given, given.maximum(tensor) == given.minimum(tensor)]
        found += [F.threshold(given, marker, 7) == 7]
        return [x.to(dtype) for x in found], (given * x, filled.masked_fill(x > 0, marker), (0 * scaled + x) * marker)

    xs = torch.ones_like(draw(2, B, H), dtype=dtype)
    tensor, centre = torch.tensor(marker, device=xs.device), marker * xs[0]
    neighbours = centre.view(torch.int16) + torch.arange(-1, H - 1, device=xs.device, dtype=torch.int16)
    state = (neighbours.view(dtype),) * 3
    results = [fk.scan(cell, xs, state, engine=engine)[0] for engine in ("triton", "torch")]
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_large_integers_stay_exact(draw):
    state = draw(B, H)
    ids = torch.randint(2**30, 2**31, (T, B, 1), device=state.device)
    assert_is_the_loop(lambda x, h: (torch.where(h > 0, x, 0), -h), ids, state, [state], lambda ys, last: last.sum())
    arguments = lambda x, h: h + (torch.where(h > 0, x + 1, x) - x), ids, state.detach()
    torch.testing.assert_close(*(fk.scan(*arguments, engine=engine) for engine in ("triton", "torch")))


@pytest.mark.parametrize("change", [lambda x: x.pow_(2), lambda x: x.detach().gt_(0)], ids=["pow_", "gt_"])
def test_in_place_operators_before_the_loop(change, draw):
    def cell(x, h):
        a, b = change(gain.detach() * 2), change(x.detach() * 2)
        return h * (a + a) + (b + b).cumsum(1)

    gain, state = draw(H), draw(B, H)
    assert_is_the_loop(cell, draw(T, B, H), state, [state])


def test_what_no_gradient_reaches_gets_none(draw):
    """With weight decay, an optimiser would shrink a parameter whose gradient is zero."""

    def cell(x, h):
        spikes = (h @ weight > threshold).float()
        return (h, spikes), h * gain.detach() + spikes + x

    weight, threshold, gain, xs, state = draw(H, H), draw(H), draw(H), draw(T, B, H), draw(B, H)
    assert_is_the_loop(cell, xs, state, [weight, threshold, gain, xs, state], lambda ys, last: ys[0].sum())
    assert [y.requires_grad for y in fk.scan(cell, xs, state, engine="triton")[0]] == [True, False]


OVERWRITING = {
    "delay line": lambda x, a, b, weight: (x, ((b @ weight).tanh(), x)),
    "swap": lambda x, a, b, weight: (x, (b.tanh(), a @ weight)),
    "shift register": lambda x, a, b, weight: (a * 1, (torch.cat([a[:, 2:], x[:, :2]], 1), b * weight[0])),
}


@pytest.mark.parametrize("name", OVERWRITING)
def test_a_state_that_is_overwritten_gets_none_or_zeros_as_in_the_loop(name, draw):
    def cell(x, state):
        return OVERWRITING[name](x, *state, weight)

    weight, state = draw(H, H), (draw(B, H), draw(B, H))
    for steps in 1, 3, 10:
        xs = draw(steps, B, H)
        assert_is_the_loop(cell, xs, state, [weight, xs, *state], lambda ys, last: last[0].sum())
        frozen = xs.detach(), (state[0], state[1].detach())
        ours, loops = (fk.scan(cell, *frozen, engine=engine)[1] for engine in ("triton", "torch"))
        assert [x.requires_grad for x in ours] == [x.requires_grad for x in loops]


def test_an_overwritten_state_has_a_second_derivative_and_may_be_changed_in_place(draw):
    weight, xs, state, found = draw(H, H), draw(T, B, H), (draw(B, H), draw(B, H)), []
    for engine in "triton", "torch":
        _, (last, _) = fk.scan(lambda x, s: (x, ((s[1] @ weight).sin(), x)), xs, state, engine=engine)
        (slope,) = torch.autograd.grad(last.mul_(2).sum(), xs, create_graph=True)
        found.append(torch.autograd.grad(slope.square().sum(), [weight, xs, *state], materialize_grads=True))
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)


def test_unused_results_with_infinite_slopes_spoil_no_gradient(draw):
    def cell(x, state):
        h = (state[0] @ weight + x).tanh()
        change = (h - h.detach()).abs()
        return (h, change.sqrt()), (h, state[1] + change.pow(0.3))

    weight, xs = draw(H, H), draw(T, B, H)
    assert_is_the_loop(cell, xs, (draw(B, H), draw(B, H)), [weight, xs], lambda ys, last: ys[0].sum())


def test_an_empty_sequence_spoils_no_gradient(draw):
    def cell(x, h):
        h = (h + (x / x.norm(dim=1, keepdim=True)) @ weight).tanh()
        return F.normalize(h @ weight, eps=0), h

    weight = draw(H, H)
    assert_is_the_loop(cell, draw(T, B, H), draw(B, H), [weight], lengths=[0, T, 1])


def test_a_random_number_on_the_cpu_serves_a_cell_on_any_device(draw):
    def cell(x, h):
        return 0 * h + torch.rand(()) + (x * torch.rand(())).cumsum(1)

    ys, _ = fk.scan(cell, 0 * draw(T, B, H), draw(B, H), engine="triton")
    assert len(ys.unique()) == T


@pytest.mark.parametrize(
    ("cell", "reason"),
    [
        (lambda x, h: h + (2 * h).detach_(), "detach_"),
        (lambda x, h: (h.register_hook(lambda grad: grad / 2), h + x)[1], "register_hook"),
        (lambda x, h: h + F.embedding(x[:, 0].long(), x.new_ones(2, H), scale_grad_by_freq=True), "scale_grad_by_freq"),
    ],
)
def test_a_gradient_that_the_kernels_would_not_give_is_refused(cell, reason, draw):
    with pytest.raises(RuntimeError, match=f"cannot serve this call: [^/]*{reason}"):
        fk.scan(cell, draw(T, B, H), draw(B, H), engine="triton")


@pytest.mark.parametrize("with_kwargs", [False, True])
def test_a_hook_for_all_modules_is_seen_by_the_next_call_and_so_is_its_removal(with_kwargs, draw, monkeypatch):
    monkeypatch.setattr(nn.modules.module, "_global_forward_hooks_with_kwargs", {})  # torch never empties it
    xs, state = draw(T, B, H), draw(B, H)
    cell = nn.RNNCell(H, H, device=xs.device)
    fk.scan(cell, xs, state, engine="triton")
    hook = nn.modules.module.register_module_forward_hook(lambda *call: 0 * call[-1], with_kwargs=with_kwargs)
    scan_route._warn_once.cache_clear()
    with hook, pytest.warns(UserWarning, match="a hook is registered for all modules"):
        assert not fk.scan(cell, xs, state)[0].any()
    assert fk.scan(cell, xs, state, engine="triton")[0].all()


@pytest.mark.filterwarnings("ignore:fastrnn_kernels runs")
def test_a_generator_advances_at_every_step(draw):
    def count():
        yield from (0.0, 1.0, 2.0)

    numbers = count()
    ys, _ = fk.scan(lambda x, h: 0 * h + next(numbers), draw(T, B, H), draw(B, H))
    assert ys[:, 0, 0].tolist() == [0, 1, 2]


@pytest.mark.filterwarnings("ignore")
def test_python_s_random_is_drawn_at_every_step_under_torch_compile(draw):
    torch.compiler.reset()
    compiled = torch.compile(fk.scan, backend="eager")
    ys, _ = compiled(lambda x, h: 0 * h + random.random(), draw(T, B, H), draw(B, H))
    assert len(ys.unique()) == T
