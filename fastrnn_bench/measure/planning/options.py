"""The options of a run. Flags, config files, `fastrnn_bench.run` and run.json are all parsed by the same types."""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any, Self

import click

from fastrnn_bench.errors import InputError, unknown
from fastrnn_bench.measure.planning.option_types import Device, Integer, ListOf, OneOf, Seconds, Text
from fastrnn_bench.results.schema import LAUNCHES, PHASES, PRECISIONS

FUSERS = ("te", "old", "none", "default")
EXECUTORS = ("profiling", "simple", "legacy", "default")
MAX_TIMEOUT_S = 86_400

POINTWISE_OPTIONS = ("cuda_pointwise_loop_level", "cuda_pointwise_block_count", "cuda_pointwise_block_size")
JIT_OPTIONS = ("fuser", "executor", *POINTWISE_OPTIONS)  # in the order in which they are applied
WHOLE_RUN_OPTIONS = ("device", "plugin", "out")  # these cannot differ between the cases of a run
CHANGEABLE_ON_RESUME = ("plugin", "timeout")

Names = Annotated[tuple[str, ...], ListOf(Text())]
Sizes = Annotated[tuple[int, ...], ListOf(Integer(1, 2**24))]


@dataclass(frozen=True, kw_only=True)
class Options:
    """Every option, with the click type that parses it and its default. docs/benchmark.md says what each one means.

    Options come in layers, such as a config file and the flags. `a | b` merges two layers: whatever `b` sets explicitly
    wins. Make a layer with `parse_options` or `Options.of`, which record what it sets.
    """

    group: Names = ("lstm",)
    models: Names = ()
    exclude: Names = ()
    baseline: Names = ()

    seq_len: Sizes = (100,)
    batch: Sizes = (64,)
    input_size: Sizes = (512,)
    hidden_size: Sizes = (512,)
    layers: Annotated[tuple[int, ...], ListOf(Integer(1, 1000))] = (1,)
    proj_size: Annotated[tuple[int, ...], ListOf(Integer(0, 2**24))] = ()
    bidirectional: Annotated[bool, click.BOOL] = False
    input_grad: Annotated[bool, click.BOOL] = True
    seed: Annotated[int, Integer(0, 2**63 - 1)] = 0

    # The defaults of `precision` and `launch` depend on the device, so `make_plan` fills them in.
    precision: Annotated[tuple[str, ...], ListOf(OneOf("precision", PRECISIONS))] = ()
    launch: Annotated[tuple[str, ...], ListOf(OneOf("launch mode", LAUNCHES))] = ()
    phase: Annotated[tuple[str, ...], ListOf(OneOf("phase", PHASES))] = ("inference", "forward", "backward", "train")

    fuser: Annotated[str, OneOf("fuser", FUSERS)] = "default"
    executor: Annotated[str, OneOf("executor", EXECUTORS)] = "default"
    cuda_pointwise_loop_level: Annotated[int | None, Integer(2, 3)] = None  # the code generator has no other nesting
    cuda_pointwise_block_count: Annotated[int | None, Integer(1, 2**31 - 1)] = None
    cuda_pointwise_block_size: Annotated[int | None, Integer(1, 2**31 - 1)] = None

    rounds: Annotated[int, Integer(1, 100)] = 3
    warmup: Annotated[int | None, Integer(0, 100_000)] = None
    nloops: Annotated[int | None, Integer(1, 100_000)] = None
    timeout: Annotated[float, Seconds(0, MAX_TIMEOUT_S, min_open=True)] = 300.0

    device: Annotated[str | None, Device()] = None
    plugin: Annotated[tuple[str, ...], ListOf(Text(), split_at_commas=False)] = ()
    out: Annotated[str | None, Text()] = None

    explicit: frozenset[str] = frozenset()  # the names of the options that this layer sets

    @classmethod
    def of(cls, **values: Any) -> Self:
        """A layer that sets these values, which must have their fields' types already."""
        return cls(**values, explicit=frozenset(values))

    def __or__(self, other: "Options") -> Self:
        changes = {name: getattr(other, name) for name in other.explicit}
        if other.explicit & {"group", "models"}:  # choosing either one replaces the whole earlier choice of models
            changes = {"group": (), "models": ()} | changes
        return replace(self, **changes, explicit=self.explicit.union(changes))

    def only(self, names: Iterable[str]) -> Self:
        """A layer with those of the named options that this one sets."""
        return self.of(**{name: getattr(self, name) for name in self.explicit.intersection(names)})

    def as_table(self) -> dict[str, Any]:
        """Every option that has a value, defaults included, as a config file or run.json holds it."""
        values = {name: value for name in OPTION_TYPES if (value := getattr(self, name)) not in (None, ())}
        return {name: list(value) if isinstance(value, tuple) else value for name, value in values.items()}


OPTION_TYPES: dict[str, click.ParamType] = {
    name: annotation.__metadata__[0] for name, annotation in Options.__annotations__.items() if name != "explicit"
}


def parse_options(given: Mapping[str, Any], display_name: Callable[[str], str] = str) -> Options:
    """Checks and converts options from a file or from Python. A value of None leaves its option unset.

    `display_name` turns an option's name into the one that an error shows.
    """
    values = {}
    for spelling, value in given.items():
        name = spelling.lower().replace("-", "_")
        if name not in OPTION_TYPES:
            raise unknown("option", spelling, OPTION_TYPES)
        if name in values:
            raise InputError(f"{name} is given twice")
        if value is not None:
            try:
                values[name] = _convert(value, OPTION_TYPES[name])
            except click.BadParameter as error:
                raise InputError(f"invalid value for {display_name(name)}: {error.message}") from None
    return Options.of(**values)


def uses_triton_interpreter() -> bool:
    """Whether TRITON_INTERPRET holds one of the words that Triton reads as true."""
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


def _convert(value: Any, option_type: click.ParamType) -> Any:
    if isinstance(option_type, ListOf) and isinstance(value, Iterable) and not isinstance(value, str | Mapping):
        return option_type([_as_text(item) for item in value])
    if isinstance(option_type, Text) and isinstance(value, bool | bytes):  # `out=False` must not name a folder
        raise click.BadParameter(f"{value!r} is not text.")
    return option_type(_as_text(value))


def _as_text(value: Any) -> str:
    """A value as it would be typed after a flag. Given the value itself, click would read 1.5 or true as 1."""
    if isinstance(value, list | tuple | Mapping):
        raise click.BadParameter(f"{value!r} is not a single value.")
    if not (text := str(os.fspath(value) if isinstance(value, os.PathLike) else value).strip()):
        raise click.BadParameter("it is empty.")
    return text
