"""Trains an snnTorch network twice: with its own loop over time, and with `fastrnn_kernels.scan`.

    pip install snntorch
    python scripts/examples/spiking.py

The task is to tell noisy spike trains apart by their firing rates. Both runs start from the same weights and see the
same batches. A spike is a threshold, so rounding flips a few, and the two losses then part by a little.
"""

import time
from collections.abc import Callable

import click
import snntorch as snn
import torch
import torch.nn.functional as F
from snntorch import utils
from torch import Tensor, nn

import fastrnn_kernels as fk

INPUTS, CLASSES = 256, 10


def build(size: int) -> nn.Module:
    """Each neuron keeps its membrane potential in an attribute."""
    return nn.Sequential(
        nn.Linear(INPUTS, size),
        snn.Leaky(beta=0.9, init_hidden=True),
        nn.Linear(size, size),
        snn.Leaky(beta=0.9, init_hidden=True),
        nn.Linear(size, CLASSES),
        snn.Leaky(beta=0.9, init_hidden=True),
    )


def own_loop(net: nn.Module, xs: Tensor) -> Tensor:
    return torch.stack([net(x) for x in xs])


def scanned(net: nn.Module, xs: Tensor) -> Tensor:
    spikes, _ = fk.scan(net, xs)
    return spikes


def train(loop: Callable[..., Tensor], size: int, rates: Tensor, labels: Tensor, seq_len: int) -> tuple[Tensor, float]:
    """Trains a new network. Returns the loss on each batch of labels, and the seconds that all took."""
    torch.manual_seed(1)
    net = build(size).to(rates.device)
    optimiser = torch.optim.Adam(net.parameters(), 5e-4, fused=True)
    losses, start = [], time.perf_counter()
    for batch in labels:
        xs = torch.bernoulli(rates[batch].expand(seq_len, -1, -1))
        utils.reset(net)
        loss = F.cross_entropy(10 * loop(net, xs).mean(0), batch)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append(loss.detach())
    return torch.stack(losses).cpu(), time.perf_counter() - start  # the copy waits for the GPU


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--steps", type=click.IntRange(1), default=60)
@click.option("--seq-len", type=click.IntRange(1, 10_000), default=100)
@click.option("--batch", type=click.IntRange(1), default=128)
@click.option("--size", type=click.IntRange(1), default=512, help="The neurons in each hidden layer.")
def main(steps: int, seq_len: int, batch: int, size: int) -> None:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    rates = (0.2 + 0.3 * torch.rand(CLASSES, INPUTS)).to(device)
    labels = torch.randint(CLASSES, (steps, batch)).to(device)

    curves, times = [], []
    for name, loop in ("its own loop", own_loop), ("fk.scan", scanned):
        with fk.record_routes() as routes:
            _, warm_up = train(loop, size, rates, labels[:2], seq_len)  # compiles, and loads libraries
        if routes:
            click.echo(f"fk.scan runs on {routes[-1].backend}: {routes[-1].reason}")
        losses, seconds = train(loop, size, rates, labels, seq_len)
        curves.append(losses)
        times.append(seconds)
        click.echo(f"{name:12}  loss {losses[0]:.4f} -> {losses[-1]:.4f} in {seconds:.2f} s, warm-up {warm_up:.2f} s")
    click.echo(f"fk.scan trains {times[0] / times[1]:.1f} times as fast")
    click.echo(f"At no step do the losses differ by more than {(curves[0] - curves[1]).abs().max():.1e}")


if __name__ == "__main__":
    main()
