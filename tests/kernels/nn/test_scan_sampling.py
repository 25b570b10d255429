"""A step that samples. Its noise is drawn before the loop, so the draws are held against torch's by distribution."""

import pytest
import torch
import torch.distributions as D
import torch.nn.functional as F

import fastrnn_kernels as fk
from fastrnn_kernels.compiler.frontend.capture.eager import MAX_VARIANTS

pytestmark = pytest.mark.filterwarnings("error:fastrnn_kernels runs")
PARAMETERS = [0.2, 0.7, 2.1]

SAMPLERS = {
    "Normal": lambda p: D.Normal(p, p).sample(),
    "Categorical": lambda p: D.Categorical(logits=p).sample()[:, None],
    "Bernoulli": lambda p: D.Bernoulli(logits=p).sample(),
    "Gamma": lambda p: D.Gamma(p, 2.0).sample(),
    "OneHotCategorical": lambda p: D.OneHotCategorical(p).sample(),
    "straight through": lambda p: D.OneHotCategoricalStraightThrough(logits=p).rsample(),
    "multinomial": lambda p: torch.multinomial(p, 1),
    "multinomial of two": lambda p: torch.multinomial(p, 2),
    "with replacement": lambda p: torch.multinomial(p, 4, replacement=True),
    "gumbel_softmax": lambda p: F.gumbel_softmax(p),
    "hard gumbel_softmax": lambda p: F.gumbel_softmax(p, hard=True),
    "normal": lambda p: torch.normal(p, 2.0) + torch.normal(1.0, p) + torch.normal(1.0, 2.0, p.shape, device=p.device),
    "bernoulli_": lambda p: torch.empty_like(p).bernoulli_(p.sigmoid()),
    "randint": lambda p: torch.randint(2, 5, p.shape, device=p.device) + torch.randint(3, p.shape, device=p.device),
    "Uniform": lambda p: D.Uniform(-p, 2 * p).sample(),
    "Laplace": lambda p: D.Laplace(p, p).rsample(),
    "Exponential": lambda p: D.Exponential(p).sample(),
    "Cauchy": lambda p: D.Cauchy(p, p).sample(),
    "LogNormal": lambda p: D.LogNormal(p, p).sample(),
    "Gumbel": lambda p: D.Gumbel(p, p).sample(),
    "Geometric": lambda p: D.Geometric(logits=-p).sample(),
    "RelaxedOneHotCategorical": lambda p: D.RelaxedOneHotCategorical(p.new_tensor(0.9), logits=p).rsample(),
    "StudentT": lambda p: D.StudentT(1 + p, p, p).sample(),
    "Independent": lambda p: D.Independent(D.Normal(p, p), 1).rsample(),
}


@pytest.mark.parametrize("name", [pytest.param(x, marks=[pytest.mark.slow] * (n > 1)) for n, x in enumerate(SAMPLERS)])
def test_a_draw_from_the_state_has_its_distribution(name, fused):
    def cell(x, state):
        """Each draw feeds the next step, but leaves its parameters as they are."""
        drawn = SAMPLERS[name](state)
        return drawn, torch.where(drawn.sum(1, keepdim=True).isnan(), 1, state)

    T, B = (20, 1000) if fused["dtype"] == torch.float64 or fused["device"] == "cuda" else (8, 64)
    state = torch.tensor(PARAMETERS, **fused).repeat(B, 1).requires_grad_()
    ours, theirs = (fk.scan(cell, None, state, engine=engine, steps=T)[0] for engine in ("auto", "torch"))
    assert (ours.shape, ours.dtype, ours.requires_grad) == (theirs.shape, theirs.dtype, theirs.requires_grad)
    assert not torch.equal(ours[0], ours[1])
    # Kolmogorov and Smirnov's distance, which passes this bound by chance once in a million tests.
    ours, theirs = (
        x.detach().flatten(0, 1).double().round(decimals=4).t().sort().values.contiguous() for x in (ours, theirs)
    )
    ranks = [torch.searchsorted(x, theirs, right=True) for x in (ours, theirs)]
    assert (ranks[0] - ranks[1]).abs().max() / (T * B) < 3.9 / (T * B) ** 0.5


def test_a_reparametrised_draw_has_its_gradient(fused):
    scale, h = torch.tensor(2.0, **fused, requires_grad=True), torch.zeros(3, 4, **fused)
    for _ in range(MAX_VARIANTS + 1):  # which would be refused if each call were captured anew
        _, last = fk.scan(lambda _, h: D.Normal(h, scale).rsample(), None, h, engine="triton", steps=2)
    torch.testing.assert_close(torch.autograd.grad(last.sum(), scale)[0], last.sum() / 2, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("sample", "reason"),
    [(lambda p: D.Poisson(p).sample(), "poisson draws"), (lambda p: D.Gamma(p, 1.0).rsample(), "its concentration")],
)
def test_other_draws_are_refused(sample, reason, fused):
    h = torch.ones(3, 4, **fused)
    assert reason in fk.explain(fk.Scan(lambda _, h: sample(h + 1)), None, h, steps=2).reason
