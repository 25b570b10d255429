"""Times eager iterations of a model before and after `convert`, and measures their peak memory."""

import statistics
from functools import partial
from typing import Any

import fastrnn_kernels
from fastrnn_bench.measure.own_model.iteration import Iteration, ModelCall
from fastrnn_bench.measure.worker.budget import SAMPLING, Budget, repeat
from fastrnn_bench.measure.worker.memory import peak_mem_mb
from fastrnn_bench.measure.worker.timers import Timer, make_timer
from fastrnn_bench.models.seeding import seeded

# The kernels' host path reaches its steady speed at the ninth call of a shape.
WARMUP = Budget(seconds=0, min_calls=10, max_calls=10)
TURNS = 3  # the two versions take turns, so that a drift in the machine's speed affects both


def time_both(call: ModelCall) -> dict[str, Any]:
    versions = {"before": Iteration(call, fastrnn_kernels.revert), "after": Iteration(call, fastrnn_kernels.convert)}
    timer = make_timer(call.device)
    samples: dict[str, list[float]] = {name: [] for name in versions}
    with seeded(call.device):
        for iteration in versions.values():
            repeat(partial(_time_ms, iteration, timer), WARMUP)
        for _ in range(TURNS):
            for name, iteration in versions.items():
                samples[name] += repeat(partial(_time_ms, iteration, timer), SAMPLING).results
        row = {f"{name}_ms": statistics.median(times) for name, times in samples.items()}
        if call.device.type == "cuda":
            row |= {f"{name}_peak_mem_mb": _peak_mem_mb(iteration) for name, iteration in versions.items()}
    return row | {"speedup": row["before_ms"] / row["after_ms"]}


def _time_ms(iteration: Iteration, timer: Timer) -> float:
    iteration.clear()
    with timer:
        iteration()
    return timer.read()


def _peak_mem_mb(iteration: Iteration) -> float:
    """The most that one iteration allocates on top of the weights and inputs."""
    iteration.clear()
    return peak_mem_mb(iteration)
