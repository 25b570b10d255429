"""The recurrences as loops, for the `py`, `jit` and `compile` models and for `fastrnn_bench.factory`."""
