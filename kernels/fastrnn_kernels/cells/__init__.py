"""The built-in cells. Each is one plain torch function, which the reference loop calls and the compiler traces."""

from .steps import CELLS, project, step

__all__ = ["CELLS", "project", "step"]
