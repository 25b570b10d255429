"""`bench model`."""

import sys
from contextlib import redirect_stdout
from typing import Any

import click

from fastrnn_bench.errors import InputError, known, one_line


@click.command("model")
@click.argument("target", metavar="FILE:FUNCTION")
@click.option("--autocast", type=click.Choice(["fp16", "bf16"]), help="Run the model under autocast to this dtype.")
def model_command(target: str, autocast: str | None) -> int:
    """Time and check your own model, before and after fastrnn_kernels.convert.

    FUNCTION takes no arguments and returns (model, inputs), both on the device to measure on. `inputs` is a tuple of
    the arguments of forward, or a dict of them. The exit status is 1 if the converted model is wrong.
    """
    file, _, function = target.rpartition(":")
    if not file or not function.isidentifier():
        raise InputError(f"expected FILE:FUNCTION, such as mine.py:build, not {target!r}")

    import torch

    from fastrnn_bench.measure.own_model.api import benchmark_model
    from fastrnn_bench.models.precision import PRECISIONS
    from fastrnn_bench.report.own_model import model_page
    from fastrnn_bench.report.page import show

    with redirect_stdout(sys.stderr):  # stdout is for the report
        model, inputs = _build(file, function)
        on_gpu = any(parameter.is_cuda for parameter in model.parameters())
        dtype = PRECISIONS[autocast].dtype if autocast else None
        with torch.autocast("cuda" if on_gpu else "cpu", dtype, enabled=dtype is not None):
            frame = benchmark_model(model, inputs)
    gpus = (parameter.device for parameter in model.parameters() if parameter.is_cuda)
    device_name = torch.cuda.get_device_name(next(gpus)) if on_gpu else "the CPU"
    show(model_page(frame, f"{type(model).__name__} on {device_name}, before and after convert"))
    return int("wrong" in {*frame["status"], *frame["inference_status"]})


def _build(file: str, function: str) -> tuple[Any, Any]:
    from fastrnn_bench.models.plugins import import_file
    from fastrnn_bench.models.workloads.user_model import model_and_inputs

    functions = {name: value for name, value in vars(import_file(file, "file")).items() if callable(value)}
    build = functions[known("function", function, functions)]
    try:
        built = build()
    except (Exception, SystemExit) as error:
        raise InputError(f"{file}:{function} raised {one_line(error)}") from error
    return model_and_inputs(built, f"{file}:{function}")
