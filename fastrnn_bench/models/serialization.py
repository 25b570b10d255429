"""Sends a model that a script or a notebook registered to a worker, which can import neither."""

import io
import linecache
import marshal
import pickle
import types
from typing import Any

import cloudpickle  # type: ignore[import-untyped]

from fastrnn_bench import _compat
from fastrnn_bench.errors import InputError, one_line
from fastrnn_bench.models import registry


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if saved := _compat.save_script_function(value):
            return _compat.load_script_function, (saved,)
        if isinstance(value, types.CodeType):  # cloudpickle may drop the file name, which locates the source
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


def serialize(model: registry.Model) -> bytes | None:
    """Returns None for a built-in model or a plugin's, which a worker imports by itself."""
    if model.origin != "caller":
        return None
    # TorchScript and Triton compile from source code, and a notebook's source is only in linecache.
    sources = {name: entry for name, entry in linecache.cache.items() if len(entry) == 4 and entry[1] is None}
    # If the group is that of the caller's own cell, step or model, the worker needs that first.
    members = [other for other in registry.models().values() if other.group == model.group]
    add_group = next((other.add_group for other in members if other.add_group and other.origin == "caller"), None)
    checked = model.workload.reference is not None
    creator = None if model.add_group else (model.name, model.group, model.workload.name, model.create, checked)
    payload = io.BytesIO()
    try:
        _Pickler(payload).dump((model.group, add_group, creator, sources))
    except (pickle.PickleError, TypeError, RuntimeError) as error:
        raise InputError(
            f"the creator of {model.name!r} uses something that cannot be sent to a worker process "
            f"({one_line(error)}). Make that inside the creator, or move the model to a plugin file."
        ) from error
    return payload.getvalue()


def deserialize(payload: bytes) -> None:
    group, add_group, creator, sources = pickle.loads(payload)
    linecache.cache.update(sources)
    if add_group and group not in registry.groups():
        add_group()
    if creator:
        registry.add_users_model(*creator)
