"""Loads plugins: the user's Python files that register models."""

import importlib.util
import sys
import zlib
from collections.abc import Iterable
from contextlib import redirect_stdout
from pathlib import Path
from types import ModuleType

from fastrnn_bench.errors import InputError, one_line
from fastrnn_bench.models.registry import current_origin


def load_plugins(paths: Iterable[str]) -> None:
    """Imports each file, once in a process, so that its `register` calls take effect."""
    for path in paths:
        import_file(path, "plugin")


def import_file(path: str, kind: str) -> ModuleType:
    """Imports a user's Python file, once in a process. `kind` is what an error calls it."""
    file = Path(path).resolve()
    name = f"_fastrnn_plugin_{zlib.crc32(bytes(file)):x}"
    if name in sys.modules:
        return sys.modules[name]
    spec = importlib.util.spec_from_file_location(name, file)
    if not file.is_file() or spec is None or spec.loader is None:
        raise InputError(f"the {kind} {path} is not an existing .py file")
    sys.path.append(str(file.parent))  # like a script, a plugin may import the files beside it
    # TorchScript and dataclasses look a definition's module up by its name.
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    origin = current_origin.set("plugin")
    try:
        with redirect_stdout(sys.stderr):  # stdout is for the results
            spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        del sys.modules[name]
        raise InputError(f"cannot load the {kind} {path}: {one_line(error)}") from error
    finally:
        current_origin.reset(origin)
    return module
