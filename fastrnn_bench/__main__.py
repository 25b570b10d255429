import sys
from pathlib import Path

# `python -m` puts the working directory first on the import path, and `bench` does not. Both must import the same code.
if not sys.flags.safe_path and Path(sys.path[0]) != Path(__file__).parents[1]:
    del sys.path[0]

from fastrnn_bench.cli.main import main

main()
