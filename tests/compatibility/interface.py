"""Describes the public interface as plain data, and finds what a later description has lost."""

import dataclasses
import inspect
import json
import re
from importlib import import_module

import click
import torch

PUBLIC_MODULES = ("fastrnn_bench", "fastrnn_bench.factory", "fastrnn_kernels")
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
VARIADIC = ("VAR_POSITIONAL", "VAR_KEYWORD")


def signatures():
    """Maps each public name to its parameters, each as [name, kind, default]. A required one has the default None."""
    found = {}
    for module in map(import_module, PUBLIC_MODULES):
        for name in module.__all__:
            value = getattr(module, name)
            if callable(value):
                found[f"{module.__name__}.{name}"] = parameters(value)
            if hasattr(value, "forward") and not issubclass(value, tuple):
                found[f"{module.__name__}.{name}.forward"] = parameters(value.forward)
            if dataclasses.is_dataclass(value):
                found |= {f"{module.__name__}.{name}.{field.name}": [] for field in dataclasses.fields(value)}
    del found["fastrnn_bench.Problem"]  # a creator is given one, and never makes one
    found["fastrnn_kernels.Scan.triton_source"] = parameters(import_module("fastrnn_kernels").Scan.triton_source)
    return found


def parameters(function):
    def default(parameter):
        return None if parameter.default is parameter.empty else re.sub(r" at 0x\w+", "", repr(parameter.default))

    return [[each.name, each.kind.name, default(each)] for each in inspect.signature(function).parameters.values()]


def signature_breaks(old, new):
    """Yields each way in which a call that fits the parameters `old` would fail, or mean something else, with `new`."""
    old_order, new_order = ([name for name, kind, _ in each if kind in POSITIONAL] for each in (old, new))
    if new_order[: len(old_order)] != old_order:
        yield f"the positional parameters were {old_order}, and are {new_order}"
    by_name = {name: (kind, default) for name, kind, default in new}
    for name, kind, default in old:
        if kind in VARIADIC:
            if kind not in (kind for _, kind, _ in new):
                yield f"*{name} is gone"
        elif name not in by_name or (by_name[name][0] == "POSITIONAL_ONLY" != kind):
            yield f"{name} is gone"
        elif default is not None and by_name[name][1] != default:
            yield f"the default of {name} was {default}, and is {by_name[name][1]}"
    for name, kind, default in new:
        if default is None and kind not in VARIADIC and name not in (name for name, _, _ in old):
            yield f"{name} is new and required"


def commands():
    """Maps each command to its flags and arguments, and each of those to what a command line may do with it."""
    from fastrnn_bench.cli.main import bench

    found = {}
    for command_name, command in bench.commands.items():
        found[command_name] = {}
        arguments = [each for each in command.params if isinstance(each, click.Argument)]
        for each in command.params:
            names = [f"argument {arguments.index(each) + 1}"] if each in arguments else each.opts + each.secondary_opts
            usage = {
                "takes_value": not getattr(each, "is_flag", False),
                "repeats": each.multiple or each.nargs == -1,
                "required": each.required,
            }
            found[command_name] |= dict.fromkeys(names, usage)
    return found


def command_breaks(old, new):
    """Yields each way in which a command line that fits the flags `old` would be refused with `new`."""
    for name, was in old.items():
        if name not in new:
            yield f"{name} is gone"
        elif new[name]["takes_value"] != was["takes_value"] or (was["repeats"] and not new[name]["repeats"]):
            yield f"{name} was {was}, and is {new[name]}"
    for name, now in new.items():
        if now["required"] and not old.get(name, {}).get("required"):
            yield f"{name} has become required"


def columns(run):
    """Maps each public frame to its columns, and each column to its kind: NumPy's letter, or O for text."""
    import fastrnn_bench as fb

    frames = {
        "load_results": fb.load_results(run),
        "load_samples": fb.load_samples(run),
        "compare": fb.compare(run, run),
        "benchmark_model": fb.benchmark_model(torch.nn.GRU(2, 2), (torch.ones(2, 1, 2),)),
    }
    return {name: {column: dtype.kind for column, dtype in frame.dtypes.items()} for name, frame in frames.items()}


def listed_names(listing):
    """The models and presets in the output of `bench list`: the first word of each indented line."""
    return sorted(set(re.findall(r"^  ([a-z][\w-]*)  ", listing, re.MULTILINE)))


def flags_in(text):
    return sorted(set(re.findall(r"--[a-zA-Z][\w-]*", text)))


def documented(names, docs):
    """The entries of a dict whose name, after its last dot, is a word of the user docs. Arguments have no name."""
    words = {*re.findall(r"\w+", docs), *flags_in(docs), "argument 1", "argument 2"}
    return {name: entry for name, entry in names.items() if name.rpartition(".")[2] in words}


def compact_json(description):
    """JSON with one line for each entry of a section."""
    return re.sub(r"\n {3,}|\n  (?=[\]}])", " ", json.dumps(description, indent=1)) + "\n"
