"""Every private or version-dependent name of torch and Triton that this package uses.

Each name has a fallback, so its removal upstream costs speed or memory, but never breaks an import or a call. Call the
functions as `_compat.cuda.name()`, because the tests reload these modules with one name after another taken away.
"""

from . import autograd, cuda, dynamo, environment, inductor, modules, triton

__all__ = ["autograd", "cuda", "dynamo", "environment", "inductor", "modules", "triton"]
