"""Triton where it is installed. Elsewhere the kernels stay plain functions that nobody calls, so importing works."""

from typing import Any

try:
    import triton
    import triton.language as tl
except ImportError as error:
    MISSING = f"Triton cannot be imported ({error})"
    INTERPRETED = False
    tl = None

    def jit(function: Any = None, **options: Any) -> Any:
        return function or jit

else:
    MISSING = ""
    INTERPRETED = bool(triton.knobs.runtime.interpret)
    jit = triton.jit


def launches_are_watched() -> bool:
    """Whether a profiler has hooked into Triton's launches. Each hook is a chain of functions, a function, or None."""
    before, after = triton.knobs.runtime.launch_enter_hook, triton.knobs.runtime.launch_exit_hook
    return bool(getattr(before, "calls", before) or getattr(after, "calls", after))


__all__ = ["INTERPRETED", "MISSING", "jit", "launches_are_watched", "tl"]
