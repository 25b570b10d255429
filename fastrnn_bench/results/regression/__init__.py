"""Finds regressions: the history of runs, each series' expected level, the gate, and likely causes."""
