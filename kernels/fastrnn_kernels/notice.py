"""Says once in a process that it is compiling, so that nobody takes a first call for a hang."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

QUIET_SECONDS = 10.0  # of all compilations together, since a call may need many short ones

_seconds = 0.0


@contextmanager
def compiling() -> Iterator[None]:
    global _seconds
    timer, start = threading.Timer(QUIET_SECONDS - _seconds, _announce), time.monotonic()
    timer.daemon = True
    if _seconds < QUIET_SECONDS:
        timer.start()
    try:
        yield
    finally:
        timer.cancel()
        _seconds += time.monotonic() - start


def _announce() -> None:
    message = (
        "fastrnn_kernels is compiling, which can take a minute for a new cell or size. Later calls reuse the code."
    )
    logging.getLogger("fastrnn_kernels").warning(message)
