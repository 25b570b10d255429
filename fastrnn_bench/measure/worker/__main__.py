"""A worker's program: runs each job that arrives on a pipe, and replies. manager/process.py is the other end."""

import os
import sys
import traceback
import warnings
from multiprocessing.connection import Connection

import torch

from fastrnn_bench import _compat
from fastrnn_bench.errors import one_line
from fastrnn_bench.measure.messages import Reply
from fastrnn_bench.measure.worker.jobs import JobRunner
from fastrnn_bench.measure.worker.launch import CaptureError
from fastrnn_bench.models import serialization
from fastrnn_bench.models.definition import Unsupported
from fastrnn_bench.models.plugins import load_plugins
from fastrnn_bench.results.stats import Outcome

# torch warns about these, and the benchmark or a plugin does them on purpose.
_EXPECTED_WARNINGS = (
    r".*torch\.jit\.\w+.* (deprecated|not supported)",
    r".*RNN module weights are not part of single contiguous chunk",  # torch does not flatten in bf16 or under autocast
    r"Converting a tensor to a Python boolean",  # batch norm checks its input's size, also while it is being traced
    r".*Profiler clears events at the end of each cycle",
    r"Attempting to run cuBLAS, but there was no current CUDA context",  # in autograd's thread, which then gets one
    r".*TensorFloat32 tensor cores .* available but not enabled",  # at --precision fp32
)


def serve(connection: Connection) -> None:
    device, plugins = connection.recv()
    for pattern in _EXPECTED_WARNINGS:
        warnings.filterwarnings("ignore", pattern)
    load_plugins(plugins)
    runner = JobRunner(device)
    connection.send("ready")

    while True:
        job, task, serialized_model = connection.recv()
        try:
            if serialized_model:
                serialization.deserialize(serialized_model)
            reply = Reply(getattr(runner, job)(task))
        except Exception as error:  # a model may raise anything, and its row is where that is reported
            reply = reply_for_error(error, device)
            if reply.restart_worker:
                connection.send(reply)
                # Exit while the traceback still keeps a half-captured graph alive, because destroying one can abort.
                os._exit(0)
        if reply.outcome.status in ("oom", "failed"):
            runner.drop_model()
        connection.send(reply)


def reply_for_error(error: Exception, device: torch.device) -> Reply:
    if isinstance(error, Unsupported):
        return Reply(Outcome(status="skipped", message=str(error)))
    if isinstance(error, CaptureError):
        return Reply(Outcome(status="skipped", message=str(error)), uncapturable=True, restart_worker=True)
    if _compat.is_out_of_memory(error):
        return Reply(Outcome(status="oom", message=one_line(error)), restart_worker=not _device_works(device))
    outcome = Outcome(status="failed", message=one_line(error))
    return Reply(
        outcome, traceback="".join(traceback.format_exception(error)), restart_worker=not _device_works(device)
    )


def _device_works(device: torch.device) -> bool:
    """After a fault on the device, every later CUDA call in the process fails."""
    try:
        torch.get_device_module(device).synchronize()
    except RuntimeError:
        return False
    return True


def _exit_with_manager() -> None:
    """The manager holds this process's stdin open and never writes to it, so end-of-file means that it has died.

    A shell waits for that, and then kills the process group. A thread could not, while a model holds the GIL.
    """
    os.posix_spawn("/bin/sh", ["sh", "-c", "read -r line; kill -KILL 0"], os.environ)


if __name__ == "__main__":
    descriptor = int(sys.argv[1])
    os.set_inheritable(descriptor, False)
    _exit_with_manager()
    serve(Connection(descriptor))
