"""Seeded random steps on small tensors of any rank. Each is written as Python text, which a failing test shows."""

import contextlib
import math
import random
import re

import torch
import torch.nn.functional as F
from torch import nn

SIZES = 1, 2, 2, 3, 3, 4, 5, 6, 8, 9, 13
MAX_NUMEL = 600

# In a form, x is a value that depends on the state. y and z broadcast against it, and w is a parameter, as wide as x.
# d is one of its dims, n that dim's size, i an index into it, ds a tuple of dims, and keep a boolean.
FORMS = """
x + y
x * y
y - x * z
x / (1 + y * y)
x * w
x.sigmoid() + F.gelu(y) + F.silu(x)
F.softplus(x).log() * y.cos()
x.relu() + y.clamp(-0.3, 0.4)
torch.maximum(x, y) + torch.logaddexp(x, z)
torch.lerp(x, y, z.sigmoid())
torch.where(y > z, x, y)
x.masked_fill((y > 0) & ~(x > 0.5), 0.25)
x.detach() * y + x
x.sum(ds, keepdim=keep)
x.mean(ds, keepdim=keep)
x.mean() + x
x.var(ds, correction=0, keepdim=keep)
(x + y).std(d, correction=0, keepdim=keep)
x.norm(1, ds, keep) + x.norm(2, ds, keep)
x.amax(ds, keep)
x.clamp(min=-0.1).amin(ds, keep)
x.logsumexp(ds, keep)
x.softmax(d)
x.log_softmax(d)
x.cumsum(d)
F.layer_norm(x, x.shape[-1:], w, eps=0.1)
F.rms_norm(x, x.shape[-1:], eps=0.1)
x.max(d, keep).values
x.relu().min(d, keep).values
x.argmax(d, True) / n + x
(x > 0).any(d, True) * x + (y > -1).all(-1, True)
(x > 0).sum(d, True) * x / n
((x > 0).long() * 3 - x.argmin(d, True)).maximum((y > 0).long()) * x / n
F.one_hot(x.argmax(-1), x.shape[-1]) * y + x
x.gather(d, x.argmin(d, True))
x.scatter(d, x.argmax(d, True), x.mean(d, True))
w[x.argmax(-1, True)]
table[x.argmax(-1, True)] * x.mean(-1, True)[..., None]
x[torch.arange(len(x), device=x.device), x.flatten(1).argmax(1) % x.shape[1] - 1]
((x.argmax(d, True) - 2).abs().clamp(1, 4) * 5 // 3 - 4) % 3 * x
x.max() - x.relu().min() + x
F.embedding(x.argmin(-1), table, padding_idx=0) + x.amax(-1, True)
x.index_select(d, torch.tensor([i, 0], device=x.device))
x.select(d, i)
x.narrow(d, i, n - i)
x[..., ::2]
x.chunk(2, d)[-1]
x.unsqueeze(d)
x.transpose(d, -1)
x.flatten(-2)
x.unflatten(d, (2, -1))
x.flip(ds)
x.roll(i + 1, d)
x.repeat_interleave(2, d)
torch.cat([x, y.expand_as(x), x.narrow(d, i, 1)], d)
torch.stack([x, y.expand_as(x)], -1)
torch.cat([x > 0, x.narrow(d, 0, 1) < 0], d) * x.mean(d, True)
F.pad(x, (i, 1), value=0.5)
x.tril(i - 1) - x.triu(1)
x.diag_embed()
(x[..., None] * x.cos()[..., None, :]).diagonal(0, -1, -2)
x[..., None] * y[..., None, :]
x[..., None] + table
x @ table
x @ x.mT
(x.mT @ y.expand_as(x)).tanh()
(x @ wide).tanh() @ wide.T
torch.linalg.solve(x @ x.mT + torch.eye(x.shape[-2], device=x.device), x)
torch.linalg.cholesky(x @ x.mT + torch.eye(x.shape[-2], device=x.device))
""".strip().splitlines()
ON_SCALARS = FORMS.index("x.cumsum(d)")  # the forms before it


class RandomStep(nn.Module):
    def __init__(self, seed):
        super().__init__()
        self._rng = rng = random.Random(seed)
        self.weights, self._lines, self._values = nn.ParameterList(), [], {}
        self.batch = (rng.choice([1, 2, 3, 5, 7]),) * (rng.random() < 0.85)
        sizes = rng.choices(SIZES, k=3)
        shapes = [(*self.batch, *rng.sample(sizes, rng.choice([0, 1, 1, 2, 2, 3]))) for _ in range(4)]
        shapes = [shape if math.prod(shape) <= MAX_NUMEL else shape[:2] for shape in shapes]
        self.input_shapes, self.state_shapes = shapes[:2], shapes[2 : rng.randint(3, 4)]
        inputs = [self._add(f"inputs[{n}]", torch.randn(shape)) for n, shape in enumerate(self.input_shapes)]
        states = [self._add(f"states[{n}]", torch.randn(shape)) for n, shape in enumerate(self.state_shapes)]
        made = [self._add(f"{state} + {self._fitted(rng.choice(inputs), state)}") for state in states]
        for _ in range(rng.randint(2, 6)):
            made.append(self._apply_any(rng.choice(made[-2:]), [*inputs, *states, *made]))
        read = made[-2:]
        new = [f"{state}.sin() / 2 + ({' + '.join(self._fitted(x, state) for x in read)}).atan()" for state in states]
        outputs = [x for x in rng.sample(made, 2) if self._values[x].shape[: len(self.batch)] == self.batch]
        self._lines.append(f"return ({', '.join([*outputs, states[0]])},), ({', '.join(new)},)")
        self.text = "\n    ".join(["def step(inputs, states, weights):", *self._lines])
        namespace = {"torch": torch, "F": F, "__name__": __name__}
        exec(self.text, namespace)
        self.step = namespace["step"]
        del self._rng, self._values

    def forward(self, inputs, states):
        return self.step(inputs, states, self.weights)

    def arguments(self, T):
        xs = tuple(torch.randn(T, *shape) for shape in self.input_shapes)
        return xs, tuple(torch.randn(shape) for shape in self.state_shapes)

    def _evaluated(self, text, **more):
        return eval(text, {"torch": torch, "F": F, "weights": self.weights, **self._values, **more})

    def _add(self, text, example=None):
        name = f"v{len(self._values)}"
        self._values[name] = self._evaluated(text).detach() if example is None else example
        self._lines.append(f"{name} = {text}  # {list(self._values[name].shape)}")
        return name

    def _weight(self, *shape):
        self.weights.append(nn.Parameter(torch.randn(shape) / shape[0] ** 0.5, self._rng.random() < 0.8))
        return f"weights[{len(self.weights) - 1}]"

    def _fitted(self, name, target):
        """The text of the value in a shape that broadcasts against the target's, with their first dims aligned."""
        shape, wanted, text = [*self._values[name].shape], self._values[target].shape, name
        while len(shape) > len(wanted):
            shape, text = shape[:-1], f"{text}.mean(-1)"
        while len(shape) < len(wanted):
            dim = self._rng.randint(min(len(self.batch), len(shape)), len(shape))
            shape, text = [*shape[:dim], 1, *shape[dim:]], f"{text}.unsqueeze({dim})"
        for dim, (size, room) in enumerate(zip(shape, wanted, strict=True)):
            if size not in (1, room):
                text += f".narrow({dim}, {size - room}, {room})" if size > room else f".mean({dim}, True)"
        return text

    def _apply_any(self, x, others):
        """Draws forms until torch accepts one, and its result is small."""
        rng, shape = self._rng, self._values[x].shape
        dims = list(range(len(shape)))[len(self.batch) * (rng.random() < 0.9) :] or [-1]
        last = shape[-1] if shape else 1
        while True:
            form, d, count = rng.choice(FORMS if shape else FORMS[:ON_SCALARS]), rng.choice(dims), len(self.weights)
            n = shape[d] if shape else 1
            fillers = {"x": x, "d": d, "n": n, "i": rng.randrange(n), "keep": rng.random() < 0.6}
            fillers["ds"] = tuple(rng.sample(dims, rng.randint(1, len(dims))))
            fillers |= {name: self._fitted(rng.choice(others), x) for name in "yz"}
            shapes = {"w": (last,), "table": (last, rng.choice(SIZES)), "wide": (last, 1100 // last + 1)}
            fillers |= {name: self._weight(*shapes[name]) for name in shapes if re.search(rf"\b{name}\b", form)}
            text = re.sub(r"\b\w+\b", lambda word: str(fillers.get(word[0], word[0])), form)  # noqa: B023
            with contextlib.suppress(RuntimeError, IndexError, ValueError):
                if 0 < self._evaluated(text).numel() <= MAX_NUMEL:
                    return self._add(text)
            self.weights = nn.ParameterList(list(self.weights)[:count])
