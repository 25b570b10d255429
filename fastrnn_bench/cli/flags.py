"""The flags that choose what to measure. They reach `measure.options` as text, to be checked as a config's are."""

import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from fastrnn_bench.measure.planning.options import DEFAULTS, EXECUTORS, FUSERS, Options, parse_options
from fastrnn_bench.results.schema import PHASES, PRECISIONS

Command = Callable[..., Any]

plugin_flag = click.option("--plugin", metavar="FILE", multiple=True, help="A Python file that registers more models.")
device_flag = click.option("--device", metavar="DEVICE", help="cpu, cuda or cuda:N.  [default: a GPU if there is one]")
timeout_flag = click.option(
    "--timeout", metavar="SECONDS", help=f"For one model at one case.  [default: {DEFAULTS['timeout']:g}]"
)


def _size_flag(key: str, meaning: str) -> Callable[[Command], Command]:
    return click.option(_flag_name(key), metavar="N,...", help=f"{meaning}  [default: {DEFAULTS[key][0]}]")


def selection_flags(command: Command) -> Command:
    flags = [
        click.option("--group", metavar="NAME,...", help="Groups from `bench list`, or all.  [default: lstm]"),
        click.option("--models", metavar="NAME,...", help="Only these models from `bench list`."),
        _size_flag("seq_len", "Steps, T."),
        _size_flag("batch", "Sequences, B."),
        _size_flag("input_size", "Input width, I."),
        _size_flag("hidden_size", "Hidden width, H."),
        _size_flag("layers", "Layers, L."),
        click.option("--bidirectional/--no-bidirectional", default=None, help="Run both directions."),
        click.option(
            "--precision",
            metavar="NAME,...",
            help=f"{', '.join(PRECISIONS)}.  [default: tf32 on a GPU, fp32 on a CPU]",
        ),
        click.option("--launch", metavar="MODE,...", help="eager, graph.  [default: both on a GPU]"),
        click.option("--phase", metavar="NAME,...", help=f"{', '.join(PHASES)}.  [default: all but step]"),
        click.option("--fuser", metavar="NAME", help=f"TorchScript's: {', '.join(FUSERS)}."),
        click.option("--executor", metavar="NAME", help=f"TorchScript's: {', '.join(EXECUTORS)}."),
        device_flag,
        click.option("--seed", metavar="N", help=f"For weights and inputs.  [default: {DEFAULTS['seed']}]"),
        click.option("--config", metavar="NAME_OR_FILE", help="A preset or a TOML file. Flags override it."),
        plugin_flag,
    ]
    for flag in reversed(flags):
        command = flag(command)
    return command


def parse_flags(values: dict[str, Any]) -> Options:
    return parse_options({key: value for key, value in values.items() if value != ()}, _flag_name)


def command_line() -> str:
    """The command as it was typed, but with an absolute path cut to its last part, as run folders get shared."""
    words = []
    for word in click.get_current_context().meta["arguments"]:
        flag, equals, value = word.partition("=") if word.startswith("--") else ("", "", word)
        words.append(flag + equals + (Path(value).name if Path(value).is_absolute() else value))
    return shlex.join(["bench", *words])


def _flag_name(key: str) -> str:
    return f"--{key.replace('_', '-')}"
