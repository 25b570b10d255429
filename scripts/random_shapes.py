"""Prints a config of random shapes, to check the planner on shapes that it was not tuned for.

python scripts/random_shapes.py --seed 1 > shapes.toml && bench --config shapes.toml
"""

import random

import click

HEAD = """\
precision = ["tf32", "fp16", "bf16"]
launch = "graph"
phase = "train"
"""
CASE = """
[[case]]
name = "{cell}-{number}"
models = ["{prefix}cudnn", "{prefix}triton"]
seq_len = {T}
batch = {B}
input_size = {I}
hidden_size = {H}
layers = {L}
bidirectional = {bidirectional}"""
PREFIXES = {"lstm": "", "gru": "gru_", "elman": "rnn_tanh_"}
RANGES = {"T": (20, 500), "B": (1, 128), "I": (32, 1200), "H": (32, 1200), "L": (1, 3)}
LARGE_BATCH_RANGES = {"B": (128, 4096), "I": (64, 1024), "H": (64, 1024), "T": (20, 500)}
# The limit on T × B × H. The check in fp64 keeps some 20 tensors of that size for each direction, or 10 GB.
MAX_OUTPUT_VALUES = 2**26
ALIGNMENT = 8


def draw_sizes(generator: random.Random) -> dict[str, int]:
    return {letter: generator.randint(*bounds) for letter, bounds in RANGES.items()}


def draw_large_batch_sizes(generator: random.Random) -> dict[str, int]:
    """One layer, with each size uniform in its logarithm."""
    sizes = {
        letter: round(low * (high / low) ** generator.random()) for letter, (low, high) in LARGE_BATCH_RANGES.items()
    }
    return sizes | {"L": 1}


@click.command(help=__doc__)
@click.option("--seed", default=0, show_default=True)
@click.option("--count", default=20, show_default=True, type=click.IntRange(min=1))
@click.option("--large-batches", is_flag=True, help="Draw B from 128 to 4096, and I and H from 64 to 1024.")
@click.option("--aligned", is_flag=True, help=f"Round I and H to multiples of {ALIGNMENT}, as most real models have.")
def main(seed: int, count: int, large_batches: bool, aligned: bool) -> None:
    generator = random.Random(seed)
    click.echo(f"# {count} random shapes from seed {seed}.\n{HEAD}", nl=False)
    for number in range(count):
        cell, prefix = list(PREFIXES.items())[number % len(PREFIXES)]
        sizes = draw_large_batch_sizes(generator) if large_batches else draw_sizes(generator)
        if aligned:
            sizes |= {letter: round(sizes[letter] / ALIGNMENT) * ALIGNMENT for letter in "IH"}
        if large_batches:
            sizes["T"] = min(sizes["T"], MAX_OUTPUT_VALUES // (sizes["B"] * sizes["H"]))
        bidirectional = generator.choice(["true", "false"])
        click.echo(CASE.format(cell=cell, number=number + 1, prefix=prefix, bidirectional=bidirectional, **sizes))


if __name__ == "__main__":
    main()
