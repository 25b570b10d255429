"""Starts, watches and ends worker processes. `worker.py` is what they run."""

import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing import Pipe
from pathlib import Path
from typing import Any, Literal, Self

import torch

from fastrnn_bench.measure.planning.task import Task
from fastrnn_bench.models import registry, shipping
from fastrnn_bench.results.stats import Outcome

Job = Literal["measure", "prepare", "keep", "verify", "profile"]

START_LIMIT_S = 300  # starting is no part of any row's timeout


@dataclass(frozen=True)
class Reply:
    outcome: Outcome
    traceback: str = ""
    uncapturable: bool = False
    retire: bool = False  # the process cannot be trusted with another row


class Worker:
    """Measures tasks in another process, which starts on first use, and again after a row has cost its life."""

    def __init__(self, device: torch.device, plugins: list[str], interpret: bool = False) -> None:
        """With `interpret`, TRITON_INTERPRET reaches the process. That is for checking only, never for timing."""
        self._setup, self._interpret = (device, plugins), interpret
        self._shipped: set[str] = set()  # the models that this process has been sent
        self._process: subprocess.Popen[bytes] | None = None
        self._ready = self._closed = False
        self._lock = threading.Lock()  # one thread may close the worker while another waits for its answer

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._closed = True
        self.stop()

    def stop(self) -> None:
        """Ends the process. The next job starts another."""
        self._kill()
        with self._lock:
            self._stop()

    @property
    def on_device(self) -> bool:
        return self._ready

    def measure(self, task: Task) -> Reply:
        return self.do("measure", task)

    def do(self, job: Job, task: Task) -> Reply:
        with self._lock:
            return self._do(job, task)

    def _do(self, job: Job, task: Task) -> Reply:
        if not self._ready:
            self._set_up()
        parcel = None if task.model in self._shipped else shipping.pack(registry.models()[task.model])
        try:
            reply: Reply = self._ask((job, task, parcel), task.timeout)
        except TimeoutError:
            self._stop()
            return Reply(Outcome(status="timeout", message=f"no result within {task.timeout:g} s (--timeout)"))
        except (EOFError, ConnectionError):
            return Reply(Outcome(status="failed", message=f"its process {self._ending()}"))
        if reply.outcome.status != "failed":  # what failed may have been the unpacking
            self._shipped.add(task.model)
        if reply.retire:
            self._stop()
        return reply

    def _start(self) -> None:
        if self._closed:
            raise ChildProcessError("the worker has been closed")
        self._connection, theirs = Pipe()
        environment = {
            "TORCHINDUCTOR_COMPILE_THREADS": "1",  # a pool of compilers would still be starting during the timing
            "KINETO_LOG_LEVEL": "6",  # or the profiler logs each start and stop, and a missing GPU as an error
            **os.environ,
            "PYTHONPATH": os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path),
        }
        if not self._interpret:
            environment.pop("TRITON_INTERPRET", None)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-m", "fastrnn_bench.measure.worker", str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.PIPE,  # see worker._die_with_parent
                stdout=2,  # whatever a model prints is no result
                env=environment,
                start_new_session=True,  # so that it and its children can be ended as one, and Ctrl-C reaches only us
            )

    def _set_up(self) -> None:
        self._start()
        try:
            self._ask(self._setup, START_LIMIT_S)
        except TimeoutError:
            self._stop()
            raise ChildProcessError(f"a worker process did not start within {START_LIMIT_S} s") from None
        except (EOFError, ConnectionError):
            raise ChildProcessError(f"a worker process {self._ending()} while starting") from None
        self._ready, self._shipped = True, set()

    def _ask(self, question: Any, timeout: float) -> Any:
        self._connection.send(question)
        if not self._connection.poll(timeout):
            raise TimeoutError
        return self._connection.recv()

    def _ending(self) -> str:
        """How the process came to close its end of the pipe."""
        process = self._process
        assert process is not None
        with suppress(subprocess.TimeoutExpired):
            process.wait(timeout=10)
        self._stop()
        if process.returncode >= 0:
            return f"exited with status {process.returncode}"
        hint = ", perhaps for lack of memory" if process.returncode == -signal.SIGKILL else ""
        return f"was ended by signal {-process.returncode} ({signal.strsignal(-process.returncode)}){hint}"

    def _stop(self) -> None:
        if self._process is None:
            return
        with self._process, self._connection:  # leaving closes the pipes and waits
            self._kill()
            self._process, self._ready = None, False

    def _kill(self) -> None:
        if (process := self._process) is not None:
            with suppress(ProcessLookupError, PermissionError):  # macOS raises the second for a process that has ended
                os.killpg(process.pid, signal.SIGKILL)
