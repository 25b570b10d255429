"""The flags that choose what to measure. Each takes its type and its default from the field of `Options`."""

import shlex
from collections.abc import Callable
from functools import reduce
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from fastrnn_bench.measure.planning.option_types import Text
from fastrnn_bench.measure.planning.options import EXECUTORS, FUSERS, OPTION_TYPES, Options
from fastrnn_bench.results.schema import PHASES, PRECISIONS

Command = Callable[..., Any]


def option_flag(name: str, metavar: str, description: str, default: str = "") -> Callable[[Command], Command]:
    """`default` is what --help says in place of the field's default."""
    value = getattr(Options, name)
    if not default and value not in (None, ()):
        default = ",".join(map(str, value)) if isinstance(value, tuple) else str(value)
    return click.option(
        f"--{name.replace('_', '-')}",
        type=OPTION_TYPES[name],
        metavar=metavar,
        help=f"{description}  [default: {default}]" if default else description,
    )


def together(*flags: Callable[[Command], Command]) -> Callable[[Command], Command]:
    return lambda command: reduce(lambda decorated, flag: flag(decorated), reversed(flags), command)


plugin_flag = click.option(
    "--plugin", type=Text(), metavar="FILE", multiple=True, help="A Python file that registers more models."
)
device_flag = option_flag("device", "DEVICE", "cpu, cuda or cuda:N.", "a GPU if there is one")
timeout_flag = option_flag("timeout", "SECONDS", "The limit for one model at one case.")
round_flags = together(
    option_flag("warmup", "N", "Discarded iterations in each round.", "by a time budget"),
    option_flag("nloops", "N", "Timed iterations in each round.", "by a time budget"),
    option_flag("timeout", "SECONDS", "The limit for one row in one round."),
)


def selection_flags(default_phase: str = "", default_launch: str = "both on a GPU") -> Callable[[Command], Command]:
    """The flags that `run`, `verify` and `profile` share. The arguments are the command's defaults, for --help."""
    return together(
        option_flag("group", "NAME,...", "Groups from `bench list`, or all."),
        option_flag("models", "NAME,...", "Only these models from `bench list`."),
        option_flag("seq_len", "N,...", "The number of time steps, T."),
        option_flag("batch", "N,...", "The number of sequences, B."),
        option_flag("input_size", "N,...", "The input size, I."),
        option_flag("hidden_size", "N,...", "The hidden size, H."),
        option_flag("layers", "N,...", "The number of layers, L."),
        option_flag("proj_size", "N,...", "The width that an LSTM projects h to, as in nn.LSTM.", "0, for none"),
        click.option("--bidirectional/--no-bidirectional", help="Run both directions."),
        option_flag("precision", "NAME,...", f"{', '.join(PRECISIONS)}.", "tf32 on a GPU, fp32 on a CPU"),
        option_flag("launch", "MODE,...", "eager, graph.", default_launch),
        option_flag("phase", "NAME,...", f"{', '.join(PHASES)}.", default_phase),
        option_flag("fuser", "NAME", f"TorchScript's fuser: {', '.join(FUSERS)}."),
        option_flag("executor", "NAME", f"TorchScript's executor: {', '.join(EXECUTORS)}."),
        device_flag,
        option_flag("seed", "N", "The seed of the weights and inputs."),
        click.option("--config", metavar="NAME_OR_FILE", help="A preset or a TOML file. Flags override it."),
        plugin_flag,
    )


def given_flags(values: dict[str, Any]) -> Options:
    """The flags that the user typed. The others must not override a config file."""
    source = click.get_current_context().get_parameter_source
    return Options.of(**{name: value for name, value in values.items() if source(name) is ParameterSource.COMMANDLINE})


def command_line() -> str:
    """The command as it was typed. Run folders get shared, so an absolute path is cut to its last part."""
    words = []
    for word in click.get_current_context().meta["arguments"]:
        flag, equals, value = word.partition("=") if word.startswith("--") else ("", "", word)
        words.append(flag + equals + (Path(value).name if Path(value).is_absolute() else value))
    return shlex.join(["bench", *words])
