"""A private name of Python's `os.environ`."""

import os

_variables = getattr(os.environ, "_data", None) if os.supports_bytes_environ else None


def get(name: str) -> str | None:
    """`os.environ.get`, which raises and catches two exceptions for a variable that is not set."""
    return os.environ.get(name) if _variables is None or name.encode() in _variables else None
