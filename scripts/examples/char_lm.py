"""Trains a character language model twice for each seed: with nn.LSTM, and after `fastrnn_kernels.convert`.

    python scripts/examples/char_lm.py [--text FILE] [--out char_lm.png]

Both runs of a seed start from the same weights and see the same batches. The default text is Python's own help topics.
"""

import copy
import time
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import click
import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

import fastrnn_kernels as fk

SMOOTHING = 20  # each plotted point is the mean loss of this many steps
COLOURS = {"nn.LSTM": "#d55e00", "fastrnn_kernels.LSTM": "#0072b2"}


class CharModel(nn.Module):
    def __init__(self, characters: int, hidden_size: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(characters, hidden_size)
        self.lstm = nn.LSTM(hidden_size, hidden_size, num_layers=2)
        self.head = nn.Linear(hidden_size, characters)

    def forward(self, window: Tensor) -> Tensor:
        """The mean loss of predicting each character of a [T + 1, B] window from the characters before it."""
        logits = self.head(self.lstm(self.embedding(window[:-1]))[0])
        return nn.functional.cross_entropy(logits.flatten(0, 1), window[1:].flatten())


class Curve(NamedTuple):
    steps: list[int]
    seconds: list[float]
    losses: list[float]


def train(model: nn.Module, windows: Tensor) -> Curve:
    optimiser = torch.optim.Adam(model.parameters(), 2e-3, fused=True)
    curve, start = Curve([], [], []), time.perf_counter()
    for chunk in windows.split(SMOOTHING):
        losses = []
        for window in chunk:
            optimiser.zero_grad()
            loss = model(window)
            loss.backward()
            optimiser.step()
            losses.append(loss.detach())
        curve.losses.append(torch.stack(losses).mean().item())  # this waits for the GPU before the clock is read
        curve.seconds.append(time.perf_counter() - start)
        curve.steps.append(len(chunk) + (curve.steps or [0])[-1])
    return curve


def plot(curves: dict[str, list[Curve]], title: str, path: Path) -> None:
    figure = Figure(figsize=(10, 4), layout="constrained")
    by_step, by_time = figure.subplots(1, 2, sharey=True)
    for (name, runs), style in zip(curves.items(), ("-", "--"), strict=True):
        for seed, curve in enumerate(runs):
            by_step.plot(curve.steps, curve.losses, style, color=COLOURS[name], lw=1.2, label=None if seed else name)
            by_time.plot(curve.seconds, curve.losses, style, color=COLOURS[name], lw=1.2)
    by_step.set(xlabel="step", ylabel="training loss (nats per character)")
    by_time.set(xlabel="wall time (s)")
    by_step.legend(frameon=False, title="one line per seed")
    figure.suptitle(title)
    figure.savefig(path, dpi=130)


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--text", type=click.Path(exists=True, dir_okay=False, path_type=Path), help="A UTF-8 file to learn.")
@click.option("--steps", type=click.IntRange(1), default=300)
@click.option("--seeds", type=click.IntRange(1), default=3)
@click.option("--seq-len", type=click.IntRange(1), default=128)
@click.option("--batch", type=click.IntRange(1), default=64)
@click.option("--hidden-size", type=click.IntRange(1), default=512)
@click.option("--out", type=click.Path(dir_okay=False, writable=True, path_type=Path), default="char_lm.png")
def main(text: Path | None, steps: int, seeds: int, seq_len: int, batch: int, hidden_size: int, out: Path) -> None:
    try:
        corpus = text.read_text("utf-8-sig") if text else "".join(topics.values())
    except UnicodeDecodeError as error:
        raise click.BadParameter(f"{text} is not UTF-8: {error}", param_hint="--text") from None
    if len(corpus) <= seq_len:
        raise click.BadParameter(f"{len(corpus)} characters are too few for --seq-len {seq_len}", param_hint="--text")
    if not out.parent.is_dir():
        raise click.BadParameter(f"there is no folder {out.parent}", param_hint="--out")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    alphabet, codes = torch.tensor([ord(character) for character in corpus], device=device).unique(return_inverse=True)

    curves: dict[str, list[Curve]] = {name: [] for name in COLOURS}
    for seed in range(seeds):
        torch.manual_seed(seed)
        starts = torch.randint(len(codes) - seq_len, (steps, 1, batch), device=device)
        windows = codes[starts + torch.arange(seq_len + 1, device=device)[:, None]]
        stock = CharModel(len(alphabet), hidden_size)
        for name, model in zip(curves, (stock, fk.convert(copy.deepcopy(stock))), strict=True):
            warm_up = train(copy.deepcopy(model).to(device), windows[:2])  # compiles, and loads libraries
            curve = train(model.to(device), windows)
            curves[name].append(curve)
            click.echo(
                f"seed {seed}  {name:21} loss {curve.losses[-1]:.4f} in {curve.seconds[-1]:.2f} s, "
                f"after a warm-up of {warm_up.seconds[-1]:.2f} s"
            )
    where = torch.cuda.get_device_name() if device == "cuda" else "a CPU"
    plot(curves, f"Character model on {where}: 2 layers, T {seq_len}, B {batch}, H {hidden_size}", out)
    click.echo(f"Wrote {out}")


if __name__ == "__main__":
    main()
