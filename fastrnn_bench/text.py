"""Reads text files as editors and spreadsheets save them, and writes them atomically."""

import re
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import chardet

from fastrnn_bench.errors import InputError

_ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "cp1252", "latin-1"]  # a few accents are too little to tell others apart
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """The text with its control characters spelled out, as in `\\x1b`. Tabs and line breaks stay.

    Left as they are, they would act on a terminal or spoil a CSV file. Half a surrogate pair cannot even be encoded.
    """
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


def read_text(path: Path, limit_mb: int) -> str:
    """The file's text, with no byte-order mark."""
    limit = limit_mb * 2**20
    try:
        with path.open("rb") as file:
            size = path.stat().st_size  # 0 for a pipe
            data = b"" if size > limit else file.read(limit + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if max(size, len(data)) > limit:
        raise InputError(f"{path} is larger than the limit of {limit_mb} MB")

    encoding = chardet.detect(data, max_bytes=limit, include_encodings=_ENCODINGS, prefer_superset=True)["encoding"]
    if encoding is None or "\0" in (text := data.decode(encoding, "replace")):  # it may be cut off inside a character
        raise InputError(f"{path} is not a text file that can be read. Save it as plain text in UTF-8.")
    return text


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads("\n".join(read_text(path, limit_mb=1).splitlines()))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path}: {error}") from None
    except RecursionError:
        raise InputError(f"{path} is nested too deeply") from None


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Adds the file's name to an OSError. That of a full disk has none."""
    try:
        yield
    except OSError as error:
        raise OSError(f"cannot write {path}: {error.strerror or error}") from error


def replace_text(path: Path, text: str) -> None:
    """Replaces the file atomically, so that a kill or a full disk leaves the old file whole."""
    draft = path.with_name(f".{path.name}.draft")
    try:
        with writing(path):
            draft.write_text(text, encoding="utf-8", newline="")
            draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_output(path: Path, text: str) -> None:
    """Writes a file that the user named, and makes its folder if necessary."""
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
