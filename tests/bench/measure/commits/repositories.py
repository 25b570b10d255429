"""Commits with made-up times.

Each has a `fastrnn_bench` of its own, whose `run` copies a stored run folder. So worktrees and processes are real, but
a round takes milliseconds, and its times are exact.
"""

from pathlib import Path

from fastrnn_bench.repository import git
from tests.bench.results.regression.nights import describe, rivals, write_night

STAND_IN = """
import shutil

def run(out, **options):
    {action}
    shutil.copytree("stored", out, dirs_exist_ok=True)
"""


def commit(subject, ms=1.0, action="pass", **changes):
    """A commit at which `triton` takes that long. `action` is a statement that each of its rounds runs first."""
    Path("fastrnn_bench.py").write_text(STAND_IN.format(action=action))
    describe(write_night("stored", 0, rivals(ms, **changes)), 0)
    git("add", "--all")
    git("commit", "--quiet", "--allow-empty", "--message", subject)
    return git("rev-parse", "HEAD")
