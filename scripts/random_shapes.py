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


@click.command(help=__doc__)
@click.option("--seed", default=0, show_default=True)
@click.option("--count", default=20, show_default=True, type=click.IntRange(min=1))
def main(seed: int, count: int) -> None:
    generator = random.Random(seed)
    click.echo(f"# {count} random shapes from seed {seed}.\n{HEAD}", nl=False)
    for number in range(count):
        cell, prefix = list(PREFIXES.items())[number % len(PREFIXES)]
        sizes = {letter: generator.randint(*bounds) for letter, bounds in RANGES.items()}
        bidirectional = generator.choice(["true", "false"])
        click.echo(CASE.format(cell=cell, number=number + 1, prefix=prefix, bidirectional=bidirectional, **sizes))


if __name__ == "__main__":
    main()
