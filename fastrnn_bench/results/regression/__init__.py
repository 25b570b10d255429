"""The regression gate. docs/regressions.md explains the method.

`history` reads the earlier runs, and `timeline` feeds them to a `tracker`, one night at a time. The tracker sets each
series' limit from its level (`levels`), its noise (`noise`) and the machine's shift (`shift`). `verdicts` holds the
rules that turn a measurement and its limit into a verdict, so a new rule goes there. `policy` reads a user's own
thresholds. `confirming` decides what --confirm measures, and `paired` compares two commits. `gate` judges one run with
all of these, and `causes` says what changed since a failing series was last good.

Times and memory are compared as logarithms, so every difference, noise and margin is relative.
"""
