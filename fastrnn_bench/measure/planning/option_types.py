"""click's parameter types, extended for the options of a run."""

import math
import re
from collections.abc import Sequence
from typing import Any

import click

from fastrnn_bench.errors import unknown


class Integer(click.IntRange):
    name = "integer"  # for messages, where click would say "integer range"


class Seconds(click.FloatRange):
    name = "number of seconds"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        seconds = super().convert(value, param, ctx)
        if math.isnan(seconds):  # NaN passes click's range check
            self.fail(f"{value!r} is not a valid {self.name}.", param, ctx)
        return seconds


class Text(click.types.StringParamType):
    """Text that is not empty, without the spaces around it."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        return super().convert(value, param, ctx).strip() or self.fail("it is empty.", param, ctx)


class Device(Text):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        device = super().convert(value, param, ctx).lower()
        if not re.fullmatch(r"cpu|cuda(:(0|[1-9]\d?))?", device):
            self.fail(f"{value!r} is not cpu, cuda or cuda:N.", param, ctx)
        return device


class OneOf(click.Choice[str]):
    """A choice in upper or lower case. A mistyped one gets a suggestion."""

    def __init__(self, kind: str, choices: Sequence[str]) -> None:
        super().__init__(choices, case_sensitive=False)
        self._kind = kind

    def get_invalid_choice_message(self, value: Any, ctx: click.Context | None) -> str:
        return str(unknown(self._kind, value, self.choices))


class ListOf(click.ParamType):
    """A list, or text with commas between its items. Repeated items are dropped."""

    name = "list"

    def __init__(self, item_type: click.ParamType, split_at_commas: bool = True) -> None:
        self._item_type, self._split_at_commas = item_type, split_at_commas
        self.holds_integers = isinstance(item_type, Integer)

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> tuple[Any, ...]:
        if isinstance(value, str):
            if self.holds_integers and (found := re.search(r"\b[1-9]\d{0,2},0\d\d\b", value)):
                self.fail(f"a comma separates items, so write {found[0]} as {found[0].replace(',', '')}.", param, ctx)
            value = [item.strip() for item in value.split(",") if item.strip()] if self._split_at_commas else [value]
        if not value:
            self.fail("it is empty.", param, ctx)
        return tuple(dict.fromkeys(self._item_type.convert(item, param, ctx) for item in value))
