"""Errors that the user can act on, and their wording."""

import difflib
import re
from collections.abc import Collection, Iterable


class InputError(ValueError):
    """A bad option or an unreadable file. The command line shows the message alone, and exits with 2."""


def unknown(kind: str, name: str, choices: Iterable[str]) -> InputError:
    """The error for a mistyped name, pointing to the nearest valid one."""
    choices = list(choices)
    nearest = difflib.get_close_matches(name, choices, n=1, cutoff=0.5)
    hint = f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from: {', '.join(choices)}."
    return InputError(f"unknown {kind} {name!r}. {hint}")


def known(kind: str, name: str, choices: Collection[str]) -> str:
    """The name, if it is one of the choices."""
    if name not in choices:
        raise unknown(kind, name, choices)
    return name


def one_line(error: BaseException) -> str:
    """An exception's type and the start of its message, short enough for a table cell."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    quotes_a_kernel = bool(lines and re.fullmatch(r"at \d+:\d+:", lines[0]))
    if quotes_a_kernel and error.__cause__:
        return one_line(error.__cause__)
    # TorchScript and Triton put the cause after the source that they quote.
    if quotes_a_kernel or (lines and "TorchScript" in lines[0]):
        lines.reverse()
    # A line that ends with a colon only announces the cause, as in "backend='inductor' raised:".
    count = next((index + 1 for index, line in enumerate(lines) if not line.endswith(":")), len(lines))
    return ": ".join([type(error).__name__, " ".join(lines[:count])]).removesuffix(": ")[:300]
