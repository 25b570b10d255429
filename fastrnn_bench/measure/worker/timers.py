"""Timers. Each adds up the time spent inside its `with` blocks, in milliseconds."""

import time

import torch


class HostTimer:
    def __init__(self) -> None:
        self._seconds = 0.0

    def __enter__(self) -> None:
        self._start = time.perf_counter()

    def __exit__(self, *error: object) -> None:
        self._seconds += time.perf_counter() - self._start

    def read(self) -> float:
        """Returns the total since the last reading."""
        seconds, self._seconds = self._seconds, 0.0
        return seconds * 1e3


class CudaTimer:
    """Times the current stream with events. Each total starts on an idle GPU, so it includes the cost of launching."""

    def __init__(self) -> None:
        self._stream = torch.cuda.current_stream()
        self._events: list[torch.cuda.Event] = []
        self._used = 0

    def __enter__(self) -> None:
        if not self._used:
            torch.cuda.synchronize()
        self._record_event()

    def __exit__(self, error_type: type[BaseException] | None, *error: object) -> None:
        if error_type is None:
            self._record_event()

    def read(self) -> float:
        """Returns the total since the last reading."""
        torch.cuda.synchronize()
        events, self._used = self._events[: self._used], 0
        return sum(start.elapsed_time(end) for start, end in zip(events[::2], events[1::2], strict=True))

    def _record_event(self) -> None:
        if self._used == len(self._events):
            self._events.append(torch.cuda.Event(enable_timing=True))
        self._events[self._used].record(self._stream)
        self._used += 1


Timer = HostTimer | CudaTimer


def make_timer(device: torch.device) -> Timer:
    return CudaTimer() if device.type == "cuda" else HostTimer()
