"""Says which of the modules' kernels compile to other machine code than in another commit or checkout.

    python scripts/compare_machine_code.py main

A refactoring that changes no machine code needs no timing. This takes no GPU, because each checkout compiles for the
stub driver of its own tests. The exit status is 1 if any kernel differs.
"""

import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import click

ROOT = Path(__file__).parents[1]

# The GPU, the module, its precision, B, H, the layers and the directions. Every engine gets at least one.
CASES = [
    "H100,lstm,fp16,64,512,1,1",
    "H100,lstm,tf32,16,768,1,1",
    "H100,lstm,fp32,64,512,1,1",
    "H100,lstm,bf16,256,128,1,1",
    "H100,lstm,fp16,136,392,1,2",
    "H100,lstm,fp16,3,384,3,1",
    "H100,lstm,tf32,256,1024,1,1",
    "H100,lstm,fp32,128,1024,1,1",
    "H100,gru,fp16,4096,256,1,1",
    "H100,relu,bf16,128,256,1,1",
    "H100,ln_lstm,tf32,64,512,1,1",
    "H100,ln_indrnn,bf16,8,650,1,1",
    "RTX 3090,lstm,fp32,1,1536,1,1",
    "A100,lstm,bf16,1024,512,1,1",
    "RTX 3090,gru,tf32,32,650,1,1",
    "RTX 4090,ln_gru,fp16,64,200,1,1",
    "B200,lstm,bf16,128,512,1,1",
    "RTX 5090,tanh,tf32,512,1024,1,1",
]

# It runs in either checkout, and so uses only what their tests have in common.
COMPILE = """
import hashlib, subprocess, sys, tempfile, pytest, triton
from tests.kernels.helpers import build, inputs_for, run
from tests.kernels.stub_driver import GPUS, pretend

def load_binary(name, cubin, *args):
    with tempfile.NamedTemporaryFile(buffering=0) as file:
        file.write(cubin)
        command = [triton.knobs.nvidia.cuobjdump.path, "-sass", file.name]
        print(name, hashlib.sha256(subprocess.run(command, capture_output=True, check=True).stdout).hexdigest())
    return load(name, cubin, *args)

gpu, name, precision, *sizes = sys.argv[1].split(",")
B, H, layers, directions = map(int, sizes)
utils = pretend(GPUS[gpu], precision, pytest.MonkeyPatch()).utils
load, utils.load_binary = utils.load_binary, load_binary
module = build(name, 16, H, "cpu", precision, num_layers=layers, bidirectional=directions == 2)
run(module, *inputs_for(module, 64 if layers > 1 else 2, B))
"""


def digests(checkout: Path, case: str) -> set[str]:
    """The name and the digest of each kernel that a training step loads."""
    paths = os.pathsep.join([str(checkout), str(checkout / "kernels"), os.environ.get("PYTHONPATH", "")])
    environment = os.environ | {"PYTHONPATH": paths, "TRITON_DISABLE_LINE_INFO": "1", "TRITON_INTERPRET": "0"}
    command = [sys.executable, "-c", COMPILE, case]
    return set(subprocess.check_output(command, cwd=checkout, env=environment, text=True).splitlines())


@click.command(help=__doc__)
@click.argument("other")
@click.option("--case", "cases", multiple=True, default=CASES, help=f'In place of the usual ones, as "{CASES[0]}".')
@click.option("--jobs", default=os.cpu_count(), help="How many processes compile at once.")
def main(other: str, cases: list[str], jobs: int) -> None:
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(jobs) as pool:
        checkout = Path(other).resolve()
        if not (checkout / "kernels").is_dir():
            checkout, archive = Path(folder), subprocess.check_output(["git", "archive", other], cwd=ROOT)
            subprocess.run(["tar", "-x"], input=archive, cwd=checkout, check=True)
        pairs = [(pool.submit(digests, ROOT, case), pool.submit(digests, checkout, case)) for case in cases]
        differing = 0
        for case, (ours, theirs) in zip(cases, pairs, strict=True):
            names = sorted({line.split()[0] for line in ours.result() ^ theirs.result()})
            click.echo(
                f"{case}: {'DIFFERS in ' + ', '.join(names) if names else f'same in {len(ours.result())} kernels'}"
            )
            differing += bool(names)
    sys.exit(bool(differing))


if __name__ == "__main__":
    main()
