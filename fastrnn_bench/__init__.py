"""Which RNN implementation is fastest here, is it right, and did it get slower?

The Python interface is the names in __init__.pyi and those of `fastrnn_bench.factory`. Every other submodule is
private. The names are imported on first use, so that reading results never imports torch, and `bench --help` imports
neither torch nor pandas.
"""

import lazy_loader

__version__ = "0.1.0"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
