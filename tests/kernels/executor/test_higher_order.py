"""A backward pass that is itself differentiated, or batched, goes through the reference loop."""

import pytest
import torch

from tests.kernels.helpers import as_state, assert_close, build, inputs_for, twin


def penalty_gradients(module, x, states):
    """The gradients of a gradient penalty, over two calls of which the second starts from the first's states."""
    leaves = [x.to(module.weight_ih_l0.dtype).detach().requires_grad_(), *module.parameters()]
    torch.manual_seed(1)
    _, last = module(leaves[0], as_state([state.to(leaves[0].dtype) for state in states]))
    y, _ = module(leaves[0], last, lengths=torch.tensor([3, 1]))
    first = torch.autograd.grad(y.square().sum(), leaves, create_graph=True)
    second = torch.autograd.grad(sum(gradient.square().sum() for gradient in first), leaves)
    return {str(n): gradient.detach() for n, gradient in enumerate([*first, *second])}


@pytest.mark.parametrize(
    ("name", "options"), [("lstm", {"num_layers": 2, "bidirectional": True}), ("ln_gru", {"zoneout": 0.25})]
)
def test_a_gradient_penalty(name, options, device):
    module = build(name, 4, 12, device, **options)
    args = inputs_for(module, 3, 2)
    assert_close(penalty_gradients(module, *args), penalty_gradients(twin(module, dtype=torch.float64), *args), 1e-4)


@pytest.mark.parametrize("way", ["is_grads_batched", "vmap"])
def test_a_batch_of_gradients(way, device):
    module = build("gru", 4, 12, device)
    x = inputs_for(module, 3, 2)[0].requires_grad_()
    y = module(x)[0]
    dys = torch.randn(4, *y.shape, device=device)

    def gradient(dy, **options):
        return torch.autograd.grad(y, x, dy, retain_graph=True, **options)[0]

    batched = torch.vmap(gradient)(dys) if way == "vmap" else gradient(dys, is_grads_batched=True)
    torch.testing.assert_close(batched, torch.stack([gradient(dy) for dy in dys]))


def test_a_first_state_that_was_changed_in_place_serves_only_the_first_derivative(device):
    module = build("gru", 4, 12, device)
    x, (h,) = inputs_for(module, 3, 2)
    loss = module(x.requires_grad_(), h)[0].sum()
    (expected,) = torch.autograd.grad(loss, x, retain_graph=True)
    h.zero_()
    assert torch.equal(torch.autograd.grad(loss, x, retain_graph=True)[0], expected)
    with pytest.raises(RuntimeError, match="modified in place"):
        torch.autograd.grad(loss, x, create_graph=True)
