"""Prints, as CSV, the host's microseconds for an eager call of a small LSTM, beside those for nn.LSTM's.

python scripts/host_time.py > host-time.csv

The layer is so small (T 8, B 8, I and H 128) that the GPU keeps up. A round is 100 calls in a row, and the two
contenders' rounds take turns. Each figure is the median of the rounds.
"""

import csv
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import click
import torch
from torch import Tensor, nn

import fastrnn_kernels as fk

T, B, H = 8, 8, 128
DTYPES = {"fp16": torch.float16, "tf32": torch.float32}

Call = Callable[[], Any]


def training(forward: Callable[[], Tensor], x: Tensor, module: nn.Module) -> Call:
    leaves, dy = [x, *module.parameters()], torch.randn_like(forward())
    return lambda: torch.autograd.grad(forward(), leaves, dy)


def calls(module: nn.Module, run_cell: bool, dtype: torch.dtype, device: str) -> Iterator[tuple[str, str, Call]]:
    """Each case's name, its pass, and its call. With `run_cell`, the case "scan" is a scan of an nn.LSTMCell."""
    x = torch.randn(T, B, H, dtype=dtype, device=device, requires_grad=True)
    packed = nn.utils.rnn.pack_padded_sequence(x.detach(), [max(1, T - row) for row in range(B)])
    cell, state = nn.LSTMCell(H, H, dtype=dtype, device=device), tuple(x.new_zeros(B, H) for _ in "hc")
    carried, step = (state[0][None], state[1][None]), x[:1].detach()
    cases = {
        "sequence": (lambda: module(x)[0], x, module),
        "packed": (lambda: module(packed)[0].data, packed.data.requires_grad_(), module),
        "scan": (lambda: fk.scan(cell, x, state)[0], x, cell)
        if run_cell
        else (lambda: module(x, carried)[0], x, module),
    }
    for name, case in cases.items():
        yield name, "training", training(*case)
        yield name, "inference", case[0]
    yield "step", "inference", lambda: module(step, carried)


def microseconds(call: Call, count: int, device: str) -> float:
    torch.get_device_module(device).synchronize()
    start = time.perf_counter()
    for _ in range(count):
        call()
    return 1e6 * (time.perf_counter() - start) / count


@click.command(help=__doc__)
@click.option("--device", default="cuda", show_default=True)
@click.option("--rounds", default=21, show_default=True)
@click.option("--calls", "count", default=100, show_default=True, help="In one round.")
def main(device: str, rounds: int, count: int) -> None:
    rows = csv.writer(sys.stdout, lineterminator="\n")
    rows.writerow(["case", "pass", "precision", "torch_us", "us", "ratio"])
    for precision, dtype in DTYPES.items():
        torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"  # which a scan follows
        theirs = nn.LSTM(H, H, dtype=dtype, device=device)
        both = list(calls(theirs, False, dtype, device)), list(calls(fk.convert(theirs), True, dtype, device))
        for (name, kind, their_call), (_, _, our_call) in zip(*both, strict=True):
            with torch.set_grad_enabled(kind == "training"):
                times = [[microseconds(f, count, device) for f in (their_call, our_call)] for _ in range(rounds + 1)]
            their_time, our_time = map(statistics.median, zip(*times[1:], strict=True))  # the first round compiles
            rows.writerow(
                [name, kind, precision, f"{their_time:.1f}", f"{our_time:.1f}", f"{our_time / their_time:.2f}"]
            )


if __name__ == "__main__":
    main()
