"""`fastrnn_bench.benchmark_model`."""

import warnings
from contextlib import nullcontext
from typing import Any

import pandas as pd
import torch
from torch import Tensor, nn

from fastrnn_bench.errors import InputError, one_line
from fastrnn_bench.measure.checks.whole_model import check
from fastrnn_bench.measure.own_model.iteration import ModelCall
from fastrnn_bench.measure.own_model.layers import Layer, Replay, describe, find_layers
from fastrnn_bench.measure.own_model.timing import time_both
from fastrnn_bench.measure.planning.options import uses_triton_interpreter
from fastrnn_bench.models.tensors import leaf_copy, tensors_in
from fastrnn_bench.models.workloads.user_model import NO_GRADIENT, arguments
from fastrnn_bench.results.own_model import PHASE_COLUMNS, PHASE_PREFIXES, TOTAL

Rows = dict[str, dict[str, Any]]  # by the name of the layer


def benchmark_model(model: nn.Module, inputs: Any) -> pd.DataFrame:
    """Times and checks `model(*inputs)` before and after `fastrnn_kernels.convert`, in training and in inference.

    `inputs` is a tuple of the arguments of `forward`, or a dict of its keyword arguments. The frame has a row for each
    recurrent layer and one named "total". Its columns describe training, and those that start with "inference_"
    describe inference. The model, its inputs and the random state are left as they were.
    """
    if not isinstance(model, nn.Module):
        raise InputError(f"the model must be an nn.Module, not a {type(model).__name__}")
    args, kwargs = arguments(inputs)
    device = _device_of([*model.parameters(), *model.buffers()] or list(tensors_in(inputs)))
    try:
        leaf_copy((model, args, kwargs))
    except (TypeError, RuntimeError) as error:
        raise InputError(f"the model and its inputs must work with copy.deepcopy: {one_line(error)}") from error

    on_device = torch.cuda.device(device) if device.type == "cuda" else nullcontext()
    with warnings.catch_warnings(), torch.inference_mode(False), on_device:
        # The rows already say what `convert` leaves, and only the fp64 reference has scattered weights.
        warnings.filterwarnings("ignore", "(convert|revert) leaves|RNN module weights are not part of single")
        phases = {
            phase: _measure(ModelCall(model, args, kwargs, phase == "training", device)) for phase in PHASE_PREFIXES
        }
    if all(rows[TOTAL]["status"] == "failed" for rows in phases.values()):
        cause = phases["inference"][TOTAL]["error"]
        raise InputError(f"the model cannot run on these inputs: {one_line(cause)}") from cause
    return _frame(phases)


def _device_of(tensors: list[Tensor]) -> torch.device:
    devices = {tensor.device for tensor in tensors} - {torch.device("cpu")}
    if len(devices) > 1 or any(device.type != "cuda" for device in devices):
        raise InputError(f"the model must be on the CPU or on one NVIDIA GPU, not on {', '.join(map(str, devices))}")
    return devices.pop() if devices else torch.device("cpu")


def _measure(call: ModelCall) -> Rows:
    try:
        layers, differentiable = find_layers(call)
    except Exception as error:  # the user's code can raise anything, and may be meant for only one of the two modes
        return {TOTAL: {"status": "failed", "reason": f"the model raised {one_line(error)}", "error": error}}
    if call.training and not differentiable:
        return {TOTAL: {"status": "skipped", "reason": NO_GRADIENT}}

    rows = {_name(layer): describe(layer) | _measure_layer(layer, call) for layer in layers}
    total = check(call, each_gradient=False) | _times(call) | _summary(rows)
    if "before_ms" in total:
        for row in rows.values():
            row["share"] = row.get("before_ms", 0) / total["before_ms"]
        total["share"] = sum(row["share"] for row in rows.values())
    return rows | {TOTAL: total}


def _name(layer: Layer) -> str:
    return {"": "model", TOTAL: f"model.{TOTAL}"}.get(layer.name, layer.name)


def _measure_layer(layer: Layer, whole: ModelCall) -> dict[str, Any]:
    if not layer.calls:
        return {"status": "skipped"}
    call = whole._replace(model=Replay(layer.module), args=(layer.calls,), kwargs={})
    return check(call, each_gradient=True) | _times(call)


def _times(call: ModelCall) -> dict[str, Any]:
    """A time from Triton's interpreter would say nothing."""
    return {} if uses_triton_interpreter() else time_both(call)


def _summary(rows: Rows) -> dict[str, str]:
    called = [row for row in rows.values() if row["calls"]]
    backends = dict.fromkeys(backend for row in called for backend in row["backend"].split("+"))
    if not called:
        reason = "no kernel ran: the model calls no nn.LSTM, nn.GRU or nn.RNN"
    elif not any(backend.startswith("triton") for backend in backends):
        reason = f"no kernel ran: {called[0]['reason']}"
    else:
        reason = "the kernels ran in Triton's interpreter, so nothing was timed" * uses_triton_interpreter()
    return {"backend": "+".join(backends), "reason": reason}


def _frame(phases: dict[str, Rows]) -> pd.DataFrame:
    names = [*dict.fromkeys(name for rows in phases.values() for name in rows if name != TOTAL), TOTAL]
    modules = {name: row["module"] for rows in phases.values() for name, row in rows.items() if name != TOTAL}
    columns = {"layer": pd.Series(names), "module": pd.Series([modules.get(name, "") for name in names])}
    for phase, rows in phases.items():
        for column, dtype in PHASE_COLUMNS.items():
            values = [rows.get(name, {}).get(column, "" if dtype is str else None) for name in names]
            columns[PHASE_PREFIXES[phase] + column] = pd.Series(values, dtype=dtype)
    return pd.DataFrame(columns)
