"""Starts, watches and ends worker processes. Their program is measure/worker/__main__.py."""

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

import torch

from fastrnn_bench.measure.messages import Job, Reply
from fastrnn_bench.measure.planning.task import Task
from fastrnn_bench.models import registry, serialization
from fastrnn_bench.results.stats import Outcome

START_TIMEOUT_S = 300  # starting a process does not count towards any row's timeout
_POLL_S = 0.5


class Worker(AbstractContextManager["Worker"]):
    """The manager's handle on a worker process. The process starts on first use, and again after a crash or timeout."""

    def __init__(self, device: torch.device, plugins: Sequence[str], interpret: bool = False) -> None:
        """With `interpret`, the process inherits TRITON_INTERPRET. That is for checking only, never for timing."""
        self._setup, self._interpret = (device, plugins), interpret
        self._sent_models: set[str] = set()
        self._process: subprocess.Popen[bytes] | None = None
        self.is_running = False  # the process has started, and so holds a CUDA context if the device is a GPU
        self._closed = False
        self._lock = threading.RLock()  # one thread may close the worker while another waits for its reply

    def __exit__(self, *error: object) -> None:
        self._closed = True
        self.stop()

    def start(self) -> None:
        """Starts the process. The first job does so too."""
        with self._lock:
            self._spawn()
            try:
                self._send_and_wait(self._setup, START_TIMEOUT_S)
            except TimeoutError:
                self.stop()
                raise ChildProcessError(f"a worker process did not start within {START_TIMEOUT_S} s") from None
            except (EOFError, ConnectionError):
                raise ChildProcessError(f"a worker process {self._describe_exit()} while starting") from None
            self.is_running, self._sent_models = True, set()

    def stop(self) -> None:
        """Ends the process. The next job starts another."""
        self._kill()  # which ends another thread's wait for its reply, and so frees the lock
        with self._lock:
            if self._process is not None:
                with self._process, self._connection:  # leaving the block closes the pipes and waits for the process
                    self._kill()
                    self._process, self.is_running = None, False

    def measure(self, task: Task) -> Reply:
        return self.run("measure", task)

    def run(self, job: Job, task: Task) -> Reply:
        with self._lock:
            if not self.is_running:
                self.start()
            model = None if task.model in self._sent_models else serialization.serialize(registry.models()[task.model])
            try:
                reply: Reply = self._send_and_wait((job, task, model), task.timeout)
            except TimeoutError:
                self.stop()
                return Reply(Outcome(status="timeout", message=f"no result within {task.timeout:g} s (--timeout)"))
            except (EOFError, ConnectionError):
                return Reply(Outcome(status="failed", message=f"its process {self._describe_exit()}"))
            if reply.outcome.status != "failed":  # a failure may have come from deserializing the model
                self._sent_models.add(task.model)
            if reply.restart_worker:
                self.stop()
            return reply

    def _spawn(self) -> None:
        if self._closed:
            raise ChildProcessError("the worker has been closed")
        self._connection, child_end = Pipe()
        environment = {
            "TORCHINDUCTOR_COMPILE_THREADS": "1",  # a pool of compilers would still be starting during the timing
            "KINETO_LOG_LEVEL": "6",  # or the profiler logs each start and stop, and a missing GPU as an error
            **os.environ,
            "PYTHONPATH": os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path),
        }
        if self._setup[0].type == "cuda":
            # torch's scan counts its steps on the CPU. For that, Inductor would spend over a minute in every process
            # on finding out which vector instructions work.
            environment.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "0")
        if not self._interpret:
            environment.pop("TRITON_INTERPRET", None)
        with child_end:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-m", "fastrnn_bench.measure.worker", str(child_end.fileno())],
                pass_fds=[child_end.fileno()],
                stdin=subprocess.PIPE,  # the worker exits when this pipe closes, so it cannot outlive the manager
                stdout=2,  # whatever a model prints goes to stderr, which keeps stdout for the results
                env=environment,
                start_new_session=True,  # its own process group: it is killed with its children, and Ctrl-C misses it
            )

    def _send_and_wait(self, message: Any, timeout: float) -> Any:
        self._connection.send(message)
        deadline = time.monotonic() + timeout
        while not self._connection.poll(min(_POLL_S, timeout)):
            # A child that the worker forked keeps the pipe open after the worker has died.
            if self._process and self._process.poll() is not None and not self._connection.poll():
                raise EOFError
            if time.monotonic() >= deadline:
                raise TimeoutError
        return self._connection.recv()

    def _describe_exit(self) -> str:
        """Cleans up after a process that closed its end of the pipe, and says how it ended."""
        process = self._process
        assert process is not None
        with suppress(subprocess.TimeoutExpired):
            process.wait(timeout=10)
        self.stop()
        if process.returncode >= 0:
            return f"exited with status {process.returncode}"
        hint = ", perhaps for lack of memory" if process.returncode == -signal.SIGKILL else ""
        return f"was ended by signal {-process.returncode} ({signal.strsignal(-process.returncode)}){hint}"

    def _kill(self) -> None:
        if (process := self._process) is not None:
            with suppress(ProcessLookupError, PermissionError):  # macOS raises the second for a process that has ended
                os.killpg(process.pid, signal.SIGKILL)
