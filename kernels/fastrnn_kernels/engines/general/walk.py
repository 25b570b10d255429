"""Runs a step function over time. On a GPU it replays CUDA graphs, since Python could not launch the steps fast enough.

A graph holds addresses, so it works on *staging* buffers: the sequences are copied through them a chunk of steps at a
time, and the other tensors once for each call. There is a graph for each power of two up to the chunk, so a new T
captures nothing. Nothing stays in the buffers between calls, so any number of calls may await their backward passes.
"""

from __future__ import annotations

import gc
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ... import _compat, notice
from ...sizes import MB
from .tracing import StepFunction, empty

MAX_CHUNK = 16  # steps
MAX_CHUNK_BYTES = 32 * MB
MAX_STAGING_BYTES = 1024 * MB  # of all walks together. Beyond that, those that ran least recently are dropped
# A CUDA graph cannot hold these operators, which wait for the GPU or call a library that may.
WAITING = ("linalg", "cholesky", "triangular_solve", "lu_", "geqrf", "ormqr", "ctc_loss")

# All graphs share one workspace of cuBLAS, so they take turns, even on different streams.
_lock = threading.RLock()
_last_streams: dict[torch.device, torch.cuda.Stream] = {}
_capture_streams: dict[torch.device, torch.cuda.Stream] = {}
_staged: weakref.WeakKeyDictionary[Walk, _Graphs] = weakref.WeakKeyDictionary()  # the most recently used comes last


class Walk:
    """Without `compiles`, the step's operators are launched one by one, which suits a walk of few steps."""

    def __init__(self, function: StepFunction, reverse: bool, compiles: bool) -> None:
        self.function, self.reverse = function, reverse
        is_on_gpu = function.device.type == "cuda"
        self._step: Callable[..., Sequence[Tensor]] = function.module
        if compiles and is_on_gpu:
            with notice.compiling():
                self._step = _compat.inductor.compile(function.module, function.examples)
        names = [str(node.target) for node in function.module.graph.nodes if node.op == "call_function"]
        self._replays = is_on_gpu and not any(part in name for name in names for part in WAITING)

    def run(self, T: int, read: list[Tensor], written: list[Tensor], fixed: list[Tensor], carried: list[Tensor]) -> Any:
        """Fills the `written` sequences, and returns what the last step carries on."""
        if not self._replays or torch.cuda.is_current_stream_capturing():
            return self.launch(T, [*read, *written], fixed, carried)
        with _lock:
            graphs = _staged.pop(self, None)
            if graphs is None or graphs.switches != _switches():
                carried = self.launch(T, [*read, *written], fixed, carried)  # which also loads the kernels
                graphs = _Graphs(self)
                while _staged and graphs.bytes + sum(other.bytes for other in _staged.values()) > MAX_STAGING_BYTES:
                    del _staged[next(iter(_staged))]
            else:
                carried = graphs.replay(T, self.reverse, read, written, fixed + carried)
            _staged[self] = graphs
        return carried

    def launch(self, T: int, sequences: Sequence[Tensor], fixed: Sequence[Tensor], carried: Sequence[Tensor]) -> Any:
        rows = [sequence.unbind() for sequence in sequences]
        for t in reversed(range(T)) if self.reverse else range(T):
            carried = self._step(*[row[t] for row in rows], *fixed, *carried)
        return list(carried)

    def release(self) -> None:
        _staged.pop(self, None)


class _Graphs:
    def __init__(self, walk: Walk) -> None:
        read, written, fixed, carried = walk.function.groups
        step_bytes = sum(value.numel * value.dtype.itemsize for value in (*read, *written))
        chunk = 1 << min(MAX_CHUNK, max(1, MAX_CHUNK_BYTES // max(step_bytes, 1))).bit_length() - 1
        with torch.inference_mode(False):
            self.read, self.written = ([empty(value, chunk) for value in group] for group in (read, written))
            self.fixed, self.carried = ([empty(value) for value in group] for group in (fixed, carried))
        self.buffers = [*self.read, *self.written, *self.fixed, *self.carried]
        self.bytes, self.switches = sum(buffer.nbytes for buffer in self.buffers), _switches()
        self.device, self.stream = walk.function.device, torch.cuda.current_stream()
        self.graphs: dict[int, torch.cuda.CUDAGraph] = {}
        while chunk:
            self.graphs[chunk], chunk = self._capture(walk, chunk), chunk // 2

    def _capture(self, walk: Walk, steps: int) -> torch.cuda.CUDAGraph:
        """`torch.cuda.graph` would also wait for the GPU and empty the allocator's cache."""
        graph, pool = torch.cuda.CUDAGraph(), next((other.pool() for other in self.graphs.values()), None)
        if self.device not in _capture_streams:
            _capture_streams[self.device] = torch.cuda.Stream(self.device)
        collects = gc.isenabled()
        gc.disable()  # which could destroy another graph, and so spoil the capture
        with torch.cuda.stream(_capture_streams[self.device]):
            graph.capture_begin(pool=pool, capture_error_mode="thread_local")
            try:
                sequences = [buffer[:steps] for buffer in (*self.read, *self.written)]
                _copy(self.carried, walk.launch(steps, sequences, self.fixed, self.carried))
            finally:
                if collects:
                    gc.enable()
                graph.capture_end()
        return graph

    def replay(self, T: int, reverse: bool, read: list[Tensor], written: list[Tensor], others: list[Tensor]) -> Any:
        self._take_turn()
        _copy([*self.fixed, *self.carried], others)
        done = 0
        for steps, graph in self.graphs.items():
            if T - done >= steps:
                staged_read, staged_written = ([x[:steps] for x in group] for group in (self.read, self.written))
            while T - done >= steps:
                start = T - done - steps if reverse else done
                _copy(staged_read, [sequence[start : start + steps] for sequence in read])
                graph.replay()
                _copy([sequence[start : start + steps] for sequence in written], staged_written)
                done += steps
        return [buffer.clone() for buffer in self.carried]

    def _take_turn(self) -> None:
        stream = torch.cuda.current_stream()
        if (last := _last_streams.setdefault(self.device, stream)) != stream:
            stream.wait_stream(last)
            _last_streams[self.device] = stream
        if stream != self.stream:
            stream.wait_stream(self.stream)
            for buffer in self.buffers:
                buffer.record_stream(stream)
            self.stream = stream


def _copy(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Tensors of one dtype are copied in one launch."""
    for dtype in {target.dtype for target in targets}:
        own = [n for n, target in enumerate(targets) if target.dtype == dtype]
        _compat.autograd.copy_all([targets[n] for n in own], [sources[n] for n in own])


def _switches() -> tuple[Any, ...]:
    """The settings by which torch picks the kernels that a graph holds."""
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    precisions = matmul.fp32_precision, cudnn.conv.fp32_precision  # type: ignore[attr-defined]
    return *precisions, cudnn.enabled, cudnn.deterministic, torch.are_deterministic_algorithms_enabled()
