"""Trains xLSTM's sLSTM as a character model twice: in a Python loop, and with `fastrnn_kernels.scan`.

    python scripts/examples/custom_cell.py

Both runs start from the same weights and see the same batches of Python's own help topics.
"""

import copy
import time
from collections.abc import Callable
from pydoc_data.topics import topics

import click
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fastrnn_kernels as fk

HEADS = 4
State = tuple[Tensor, ...]


class SLSTMCell(nn.Module):
    """An LSTM with exponential gates, a normaliser n, a stabiliser m, and a block-diagonal recurrent matrix."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.input = nn.Linear(size, 4 * size)
        self.recurrent = nn.Parameter(torch.randn(HEADS, size // HEADS, 4, size // HEADS) / size**0.5)

    def forward(self, x: Tensor, state: State) -> State:
        h, c, n, m = state
        recurrent = torch.einsum("bnk,nkgj->bgnj", h.unflatten(1, (HEADS, -1)), self.recurrent)
        i, f, z, o = (self.input(x) + recurrent.flatten(1)).chunk(4, 1)
        log_f = m + F.logsigmoid(f)
        m = torch.maximum(i, log_f)
        i, f = torch.exp(i - m), torch.exp(log_f - m)
        c, n = f * c + i * z.tanh(), f * n + i
        return o.sigmoid() * c / n, c, n, m


def python_loop(cell: nn.Module, xs: Tensor, state: State) -> tuple[Tensor, State]:
    outputs = []
    for x in xs:
        state = cell(x, state)
        outputs.append(state[0])
    return torch.stack(outputs), state


def train(model: nn.ModuleList, loop: Callable[..., tuple[Tensor, State]], windows: Tensor) -> tuple[Tensor, float]:
    """Trains a copy of the model. Returns the loss on each [T + 1, B] window, and the seconds that all took."""
    embedding, cell, head = model = copy.deepcopy(model)
    optimiser = torch.optim.Adam(model.parameters(), 2e-3, fused=True)
    losses, start = [], time.perf_counter()
    for window in windows:
        xs = embedding(window[:-1])
        ys, _ = loop(cell, xs, (torch.zeros_like(xs[0]),) * 4)
        loss = F.cross_entropy(head(ys).flatten(0, 1), window[1:].flatten())
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append(loss.detach())
    return torch.stack(losses).cpu(), time.perf_counter() - start  # the copy waits for the GPU


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--steps", type=click.IntRange(1), default=200)
@click.option("--seq-len", type=click.IntRange(1, 10_000), default=128)
@click.option("--batch", type=click.IntRange(1), default=32)
@click.option("--head-size", type=click.IntRange(1), default=64, help=f"The cell has {HEADS} heads.")
def main(steps: int, seq_len: int, batch: int, head_size: int) -> None:
    torch.manual_seed(0)
    torch.backends.cuda.matmul.allow_tf32 = True  # for both loops
    device, size = "cuda" if torch.cuda.is_available() else "cpu", HEADS * head_size
    alphabet, codes = torch.tensor([*map(ord, "".join(topics.values()))]).unique(return_inverse=True)
    starts = torch.randint(len(codes) - seq_len, (steps, 1, batch))
    windows = codes[starts + torch.arange(seq_len + 1)[:, None]].to(device)
    cell = SLSTMCell(size)
    model = nn.ModuleList([nn.Embedding(len(alphabet), size), cell, nn.Linear(size, len(alphabet))]).to(device)

    xs = torch.zeros(seq_len, batch, size, device=device)
    route = fk.explain(fk.Scan(cell), xs, (xs[0],) * 4)
    click.echo(f"fk.scan runs on {route.backend}: {route.reason}")
    curves = []
    for name, loop in ("Python loop", python_loop), ("fk.scan", fk.scan):
        _, warm_up = train(model, loop, windows[:2])  # compiles, and loads libraries
        losses, seconds = train(model, loop, windows)
        curves.append(losses)
        click.echo(f"{name:11}  loss {losses[0]:.4f} -> {losses[-1]:.4f} in {seconds:.2f} s, warm-up {warm_up:.2f} s")
    click.echo(f"At no step do the losses differ by more than {(curves[0] - curves[1]).abs().max():.1e}")


if __name__ == "__main__":
    main()
