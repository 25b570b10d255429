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

_INSTALL_FOLDERS = ("site-packages", "dist-packages")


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
    _extend_import_path(file)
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


def _extend_import_path(file: Path) -> None:
    """Lets the file import from its repository's root and `src`, the working directory, and its own folder.

    All but the last come before the installed packages, as in another commit's checkout, so that a stale installed
    copy is not measured in place of the repository's code. They come after the standard library, which torch needs.
    """
    root = next((folder for folder in file.parents if (folder / ".git").exists()), None)
    known = [Path(entry).resolve() for entry in sys.path]
    place = next((index for index, entry in enumerate(known) if entry.name in _INSTALL_FOLDERS), len(known))
    sources = dict.fromkeys([root, root / "src", Path.cwd()] if root else [Path.cwd()])
    # Workers inherit this path, and must not find another copy of the benchmark first.
    leading = [folder for folder in sources if folder.is_dir() and not (folder / "fastrnn_bench").exists()]
    sys.path[place:place] = [str(folder) for folder in leading if folder not in known[:place]]
    sys.path += [str(folder) for folder in (*sources, file.parent) if folder.is_dir() and str(folder) not in sys.path]
