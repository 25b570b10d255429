"""Triton where it is installed. Elsewhere the kernels stay plain functions that nobody calls, so importing works."""

from typing import Any

try:
    import triton
    import triton.language as tl
except ImportError as error:
    MISSING = f"Triton cannot be imported ({error})"
    INTERPRETED = False
    tl = None
    launch_hooks: Any = None

    def jit(function: Any = None, **options: Any) -> Any:
        return function or jit

else:
    MISSING = ""
    INTERPRETED = bool(triton.knobs.runtime.interpret)
    jit, launch_hooks = triton.jit, triton.knobs.runtime.launch_enter_hook

__all__ = ["INTERPRETED", "MISSING", "jit", "launch_hooks", "tl"]
