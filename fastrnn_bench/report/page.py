"""Lines and tables of plain text, shown on a terminal or written as Markdown. Markup in them is escaped."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from fastrnn_bench.text import printable, write_output

# An underscore inside a word means nothing to Markdown, and most model names have one.
_MARKUP = re.compile(r"[\\`*\[\]|$~#@]|(?<![^\W_])_|_(?![^\W_])")
_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})


@dataclass(frozen=True)
class Heading:
    text: str


@dataclass(frozen=True)
class TextTable:
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    numbers: range  # the columns that are aligned right


@dataclass(frozen=True)
class Code:
    """One line to copy."""

    line: str


Block = Heading | TextTable | Code | str


def publish(blocks: Iterable[Block], summary: Path | None) -> None:
    """Shows the blocks, and also writes them to `summary` as Markdown."""
    blocks = list(blocks)
    show(blocks)
    if summary:
        write_output(summary, markdown(blocks))


def show(blocks: Iterable[Block]) -> None:
    console = Console()
    for block in blocks:
        if isinstance(block, Heading):
            console.print(_text(block.text, style="bold"), soft_wrap=True)
        elif isinstance(block, TextTable):
            console.print(_text(f"\n{block.title}", style="bold"), soft_wrap=True)
            console.print(_terminal_table(block))
        else:
            console.print(_text(f"    {block.line}" if isinstance(block, Code) else block), soft_wrap=True)


def markdown(blocks: Iterable[Block]) -> str:
    parts = []
    for block in blocks:
        if isinstance(block, Heading):
            parts.append(f"## {_escape(block.text)}")
        elif isinstance(block, TextTable):
            parts += [f"**{_escape(block.title)}**", "\n".join(_markdown_table(block))]
        elif isinstance(block, Code):
            parts.append("    " + printable(block.line).replace("\n", "\n    "))  # unlike a fence, nothing can end it
        elif block:
            parts.append(_escape(block))
    return "\n\n".join(parts) + "\n"


def _text(text: str, style: str = "") -> Text:
    return Text(printable(text), style)


def _terminal_table(source: TextTable) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for column, name in enumerate(source.header):
        table.add_column(Text(name), justify="right" if column in source.numbers else "left", overflow="fold")
    for row in source.rows:
        table.add_row(*map(_text, row))
    return table


def _markdown_table(table: TextTable) -> Iterator[str]:
    rule = ["--:" if column in table.numbers else "---" for column in range(len(table.header))]
    for cells in (map(_escape, table.header), rule, *(map(_escape, row) for row in table.rows)):
        yield f"| {' | '.join(cells)} |"


def _escape(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", " ".join(printable(text).split())).translate(_ENTITIES)
