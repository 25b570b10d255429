"""Summarises a profiler's trace of one iteration."""

import json
import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any, NamedTuple

MARK = "## {} ##"  # the format of fastrnns's profiler ranges

Event = dict[str, Any]  # its `ts` and `dur` are in microseconds

_GPU_WORK = ("kernel", "gpu_memcpy", "gpu_memset")


class Kernel(NamedTuple):
    name: str
    launches: int
    ms: float


@dataclass(frozen=True)
class Summary:
    launches: int
    busy_ms: float  # the time during which at least one kernel ran
    idle_ms: float  # the rest, from the start of forward to the end of the last kernel
    kernels: list[Kernel]  # the costliest first


def summarise(trace: str, on_gpu: bool) -> Summary | None:
    """On a CPU, torch's outermost operators stand in for kernels. None if the trace holds no such work."""
    events = sorted((e for e in json.loads(trace)["traceEvents"] if "dur" in e), key=lambda e: (e["ts"], -e["dur"]))
    work = [event for event in events if event.get("cat") in _GPU_WORK] if on_gpu else _outermost_operators(events)
    if not work:
        return None
    busy, end = 0.0, -math.inf
    by_name = defaultdict(list)
    for event in work:
        busy += max(0, _end(event) - max(event["ts"], end))  # kernels of different streams may overlap
        end = max(end, _end(event))
        by_name[event["name"]].append(event["dur"])
    start = min(event["ts"] for event in events if event is work[0] or event["name"] == MARK.format("forward"))
    kernels = [Kernel(name, len(times), sum(times) / 1e3) for name, times in by_name.items()]
    return Summary(len(work), busy / 1e3, (end - start - busy) / 1e3, sorted(kernels, key=lambda kernel: -kernel.ms))


def _outermost_operators(events: list[Event]) -> list[Event]:
    outermost: list[Event] = []
    for event in events:
        if event["name"].startswith("aten::") and (not outermost or event["ts"] >= _end(outermost[-1])):
            outermost.append(event)
    return outermost


def _end(event: Event) -> float:
    return event["ts"] + event["dur"]
