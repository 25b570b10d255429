"""Looks up a name that a version of torch or Triton may lack."""

import functools
from typing import Any


def find(root: Any, path: str, fallback: Any = None) -> Any:
    try:
        return functools.reduce(getattr, path.split("."), root)
    except AttributeError:
        return fallback
