"""`scan` and `Scan`: any recurrent cell in plain PyTorch, run over a sequence in fused kernels."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from ..compiler.frontend import trees
from .route import LOOP, SCAN_ENGINES, Route, check_engine
from .scan_call import ScanCall, read_scan_call
from .scan_capture import Fused
from .scan_route import fused_or_reason, run_scan


def scan(
    cell: Callable[..., Any],
    xs: Any,
    state: Any = None,
    lengths: Any = None,
    resets: Tensor | None = None,
    reverse: bool = False,
    engine: str = "auto",
    *,
    steps: int | None = None,
) -> tuple[Any, Any]:
    """The stacked outputs and the last state of the loop `for x in xs: ... cell(x, state)`, with all its gradients.

    `xs` is a tensor [T, ...] and `state` a tensor, or each a tuple or dict of them. The cell returns its new state,
    whose first tensor is then the output, or `(output, new state)`, where the output may be None. Without `xs`, it is
    called `steps` times as `cell(None, state)`. Without a state, it is called as `cell(x)` and returns its output.
    What it assigns to its modules' attributes is left there as by the loop.

    Past its entry in `lengths` [B], a sequence keeps its state and has zero outputs. Where `resets` [T, B] is true, the
    state that enters the step is zero. With either, `xs` is [T, B, ...] and the state [B, ...]. `reverse` walks from
    the last step to the first.

    `engine="auto"` takes the fastest way. `"triton"` raises unless our kernels run every recurrence, `"graph"` has the
    general engine run them all, and `"torch"` runs the loop.
    """
    return _run(cell, *read_scan_call(xs, state, lengths, resets, reverse, engine, False, steps))


class Scan(nn.Module):
    """`scan` as a layer. With `batch_first`, the inputs, the outputs and `resets` are [B, T, ...]."""

    def __init__(
        self, cell: Callable[..., Any], batch_first: bool = False, reverse: bool = False, engine: str = "auto"
    ) -> None:
        super().__init__()
        check_engine(engine, SCAN_ENGINES)
        if not callable(cell):
            raise TypeError(f"Scan takes a module or a function as its cell, got {type(cell).__name__}")
        self.cell, self.batch_first, self.reverse, self.engine = cell, batch_first, reverse, engine

    def forward(
        self, xs: Any, state: Any = None, lengths: Any = None, resets: Tensor | None = None, *, steps: int | None = None
    ) -> tuple[Any, Any]:
        outputs, state = _run(self.cell, *self._read_call(xs, state, lengths, resets, steps))
        return trees.map_leaves(lambda y: y.transpose(0, 1), outputs) if self.batch_first else outputs, state

    def triton_source(self, xs: Any, state: Any = None, *, steps: int | None = None) -> str:
        """The Triton code of the step and its gradient, as generated for these arguments. Nothing is launched."""
        fused = fused_or_reason(self.cell, *self._read_call(xs, state, None, None, steps))
        chains = [] if isinstance(fused, str) else fused.program.chains
        compiled = [each for chain in chains for each in (*chain.cells, *(stage.engine for stage in chain.general))]
        if sources := [each.source for each in compiled if each.source]:
            return "\n\n".join(sources)
        raise RuntimeError(f"this call has no Triton code: {_route_of(fused).reason}")

    def extra_repr(self) -> str:
        return f"batch_first={self.batch_first}, reverse={self.reverse}, engine={self.engine!r}"

    def _read_call(self, xs: Any, state: Any, lengths: Any, resets: Any, steps: int | None) -> tuple[Any, ScanCall]:
        return read_scan_call(xs, state, lengths, resets, self.reverse, self.engine, self.batch_first, steps)


def explain_scan(layer: Scan, xs: Any, state: Any, lengths: Any, resets: Tensor | None, steps: int | None) -> Route:
    return _route_of(fused_or_reason(layer.cell, *layer._read_call(xs, state, lengths, resets, steps)))


def _route_of(fused: Fused | str) -> Route:
    if isinstance(fused, str):
        return Route(LOOP, fused)
    return fused.recording.fusion_for(fused.call).route(fused.program, fused.call)[0]


def _run(cell: Callable[..., Any], nesting: Any, call: ScanCall) -> tuple[Any, Any]:
    if not call.states and isinstance(cell, (nn.RNNCellBase, nn.RNNBase)):
        raise TypeError(f"scan: this {type(cell).__name__} needs a first state, or every step would start from zeros")
    outputs, states = run_scan(cell, nesting, call)
    return outputs, trees.nest(nesting[2][1], iter(states))
