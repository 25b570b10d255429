"""The public name of fastrnns/factory.py, which replaces `fastrnns.factory`."""

from fastrnn_bench.fastrnns.factory import *  # noqa: F403
from fastrnn_bench.fastrnns.factory import __all__ as __all__
