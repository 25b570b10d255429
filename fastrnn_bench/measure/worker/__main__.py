"""A worker's program: does the jobs that arrive on a pipe, and answers each. `process.Worker` is the other end."""

import os
import signal
import sys
import threading
import traceback
import warnings
from multiprocessing.connection import Connection

import torch

from fastrnn_bench import _compat
from fastrnn_bench.errors import one_line
from fastrnn_bench.measure.manager.process import Reply
from fastrnn_bench.measure.worker.jobs import JobRunner
from fastrnn_bench.measure.worker.launch import CaptureError
from fastrnn_bench.measure.worker.timers import synchronize
from fastrnn_bench.models import shipping
from fastrnn_bench.models.definition import Unsupported
from fastrnn_bench.models.plugins import load_plugins
from fastrnn_bench.results.stats import Outcome

# Warnings about what the benchmark does on purpose.
_EXPECTED_WARNINGS = (
    r".*torch\.jit\.\w+.* (deprecated|not supported)",
    r".*RNN module weights are not part of single contiguous chunk",  # torch flattens none in bf16 or under autocast
    r"Converting a tensor to a Python boolean",  # batch norm checks its input's size, also while it is being traced
    r".*Profiler clears events at the end of each cycle",
    r".*TensorFloat32 tensor cores .* available but not enabled",  # at --precision fp32
)


def serve(connection: Connection) -> None:
    device, plugins = connection.recv()
    for pattern in _EXPECTED_WARNINGS:
        warnings.filterwarnings("ignore", pattern)
    load_plugins(plugins)
    bench = JobRunner(device)
    connection.send("ready")

    while True:
        job, task, parcel = connection.recv()
        try:
            if parcel:
                shipping.unpack(parcel)
            reply = Reply(getattr(bench, job)(task))
        except Exception as error:  # a model may raise anything, and its row is where that is reported
            reply = _explain(error, device)
            if reply.retire:
                connection.send(reply)
                os._exit(0)  # now, while the traceback keeps a half-captured graph alive: destroying one can abort
        if reply.outcome.status in ("oom", "failed"):
            bench.drop_model()
        connection.send(reply)


def _explain(error: Exception, device: torch.device) -> Reply:
    if isinstance(error, Unsupported):
        return Reply(Outcome(status="skipped", message=str(error)))
    if isinstance(error, CaptureError):
        return Reply(Outcome(status="skipped", message=str(error)), uncapturable=True, retire=True)
    if _compat.is_out_of_memory(error):
        return Reply(Outcome(status="oom", message=one_line(error)), retire=not _healthy(device))
    outcome = Outcome(status="failed", message=one_line(error))
    return Reply(outcome, traceback="".join(traceback.format_exception(error)), retire=not _healthy(device))


def _healthy(device: torch.device) -> bool:
    """After a fault on the device, every later CUDA call in the process fails."""
    try:
        synchronize(device)
    except RuntimeError:
        return False
    return True


def _die_with_parent() -> None:
    """The parent holds this process's standard input open and never writes, so its end is the parent's end."""
    os.read(0, 1)
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    threading.Thread(target=_die_with_parent, daemon=True).start()
    serve(Connection(int(sys.argv[1])))
