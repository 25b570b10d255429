"""The program that measures one commit: it calls `fastrnn_bench.run` for each request. runner.py is the other end.

It runs as a script, with that commit's `fastrnn_bench` on its path. So it may use only the public interface, which
every release has. Staying alive between rounds saves importing torch for each.
"""

import sys
from contextlib import suppress
from multiprocessing.connection import Connection


def serve(connection: Connection) -> None:
    """Replies with None after a run, or with the exception that stopped it, as text."""
    from fastrnn_bench import run

    while True:
        options = connection.recv()
        try:
            run(**options)
        except Exception as error:  # a broken commit may raise anything, and the other end decides what that means
            connection.send(str(error) if isinstance(error, ValueError) else f"{type(error).__name__}: {error}")
        else:
            connection.send(None)


if __name__ == "__main__":
    with suppress(EOFError, ConnectionError):
        serve(Connection(int(sys.argv[1])))
