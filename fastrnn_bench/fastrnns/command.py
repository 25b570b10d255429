"""`bench fastrnns`: fastrnns's flags, translated into a run of one round."""

import argparse
from collections.abc import Sequence
from typing import NoReturn

import click

from fastrnn_bench.errors import InputError, unknown
from fastrnn_bench.measure.planning.config import Config
from fastrnn_bench.measure.planning.options import (
    EXECUTORS,
    FUSERS,
    MAX_TIMEOUT_S,
    POINTWISE_OPTIONS,
    Options,
    parse_options,
)
from fastrnn_bench.measure.progress import Observer
from fastrnn_bench.results.schema import FAULTS

_SIZE_FLAGS = {
    "seq_len": "seqLength",
    "layers": "numLayers",
    "input_size": "inputSize",
    "hidden_size": "hiddenSize",
    "batch": "miniBatch",
}
_RNNS = ["cudnn", "aten", "jit", "jit_premul", "jit_premul_bias", "jit_simple", "jit_multilayer", "py"]
_CNNS = ["resnet18", "resnet18_jit", "resnet50", "resnet50_jit"]
_VARIABLE_LENGTH_RNNS = ["vl_cudnn", "vl_jit", "vl_py"]
_FIXED_OPTIONS = Options.of(
    phase=("forward", "backward"), launch=("eager",), rounds=1, input_grad=False, timeout=float(MAX_TIMEOUT_S)
)


def main(words: Sequence[str], command: str, progress: type[Observer]) -> int:
    """Returns the exit status. `command` is recorded in the run folder."""
    args = _parser().parse_args(words)
    groups = _groups(args)
    names = (*_SIZE_FLAGS, *POINTWISE_OPTIONS, "warmup", "nloops", "device", "plugin", "fuser", "executor")
    given = parse_options({name: getattr(args, name) for name in names}, _flag_name)
    flags = given.only(given.explicit - {"layers"}) | _FIXED_OPTIONS

    from fastrnn_bench.fastrnns import output
    from fastrnn_bench.measure.manager.runner import execute
    from fastrnn_bench.measure.manager.session import new_run
    from fastrnn_bench.results.load import load_results, load_samples

    cases = _cases(groups, given.layers)
    with new_run(flags, cases, command) as (plan, folder):
        if not args.print_json:
            click.echo(_as_parsed(args), err=True)
        execute(plan, folder, progress)
    results = load_results(folder.path)

    if args.print_json == "oss":
        click.echo(output.oss(results, groups))
    elif args.print_json == "pep":
        click.echo(output.pep(results, load_samples(folder.path), groups), nl=False)
    else:
        click.echo(output.table(results, groups, args.sep), err=True)
    click.echo("\n".join([*output.notes(results), f"Wrote {folder.path}"]), err=True)
    return int(results["status"].isin([*FAULTS, "oom"]).any() or not (results["status"] == "ok").any())


class _Parser(argparse.ArgumentParser):
    """This command uses argparse, because click has no options that take a list separated by spaces."""

    def error(self, message: str) -> NoReturn:
        raise InputError(message)


def _flag_name(option: str) -> str:
    return f"--{_SIZE_FLAGS.get(option, option.replace('_', '-'))}"


def _parser() -> _Parser:
    parser = _Parser(prog="bench fastrnns", description="fastrnns's flags, defaults and output.")
    add = parser.add_argument
    for key, flag in _SIZE_FLAGS.items():
        add(f"--{flag}", dest=key, type=int, metavar="N", help=f"default: {getattr(Options, key)[0]}")
    add("--warmup", type=int, default=10, metavar="N", help="discarded iterations; default: 10")
    add("--nloops", type=int, default=100, metavar="N", help="recorded iterations; default: 100")
    add("--device", default="cuda", help="default: cuda")
    add("--group", nargs="*", default=["cnns", "rnns"], help="default: cnns rnns")
    add("--rnns", nargs="*", metavar="NAME", help=f"default: {' '.join(_RNNS)}")
    add("--cnns", nargs="*", metavar="NAME", help=f"default: {' '.join(_CNNS)}")
    add("--variable-lstms", "--variable_lstms", action="store_true", help=f"add {' '.join(_VARIABLE_LENGTH_RNNS)}")
    add("--sep", default=" ", help="between the table's columns")
    add("--print-json", "--print_json", nargs="?", const="oss", choices=["oss", "pep"], help="JSON on stdout")
    add("--fuser", default="te", choices=FUSERS, help="default: te")
    add("--executor", choices=EXECUTORS, help="applied after --fuser")
    for key in POINTWISE_OPTIONS:
        add(f"--{key.replace('_', '-')}", f"--{key}", type=int, metavar="N", help="for the te fuser's CUDA code")
    add("--plugin", action="append", metavar="FILE", help="a Python file that registers more runners")
    return parser


def _as_parsed(args: argparse.Namespace) -> argparse.Namespace:
    """The first line that fastrnns prints. The sizes have no argparse default, to tell if --miniBatch was given."""
    values = vars(args).copy()
    sizes = {flag: values.pop(key) or getattr(Options, key)[0] for key, flag in _SIZE_FLAGS.items()}
    return argparse.Namespace(**sizes, **values)


def _groups(args: argparse.Namespace) -> dict[str, list[str]]:
    """The runners of each group that was asked for, under its name in the JSON, in fastrnns's order."""
    groups = {
        "vl_lstm": _VARIABLE_LENGTH_RNNS * args.variable_lstms,
        "lstm": (args.rnns or _RNNS) * ("rnns" in args.group),
        "resnet": (args.cnns or _CNNS) * ("cnns" in args.group),
    }
    errors = [unknown("group", word, ["rnns", "cnns"]) for word in args.group if word not in ("rnns", "cnns")]
    if not any(groups.values()):
        raise errors[0] if errors else InputError("--group is empty, so there is nothing to run")
    for error in errors:
        click.echo(f"Warning: ignoring the {error}", err=True)
    if args.variable_lstms and args.warmup + args.nloops > 30:
        click.echo("Warning: vl_jit and vl_py are slow. A smaller --warmup and --nloops would save time.", err=True)
    return {group: list(dict.fromkeys(names)) for group, names in groups.items() if names}


def _cases(groups: dict[str, list[str]], layers: tuple[int, ...]) -> Config:
    """The ResNets are a case of their own, because in fastrnns they ignore --numLayers."""
    names = list(dict.fromkeys(name for names in groups.values() for name in names))
    cases = {
        "rnns": Options.of(models=tuple(name for name in names if name not in _CNNS), layers=layers),
        "cnns": Options.of(models=tuple(name for name in names if name in _CNNS)),
    }
    return Config(cases={name: case for name, case in cases.items() if case.models})
