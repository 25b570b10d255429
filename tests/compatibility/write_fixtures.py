"""Has the release on PYTHONPATH write its fixtures into a new folder. README.md says how to run this."""

import os
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import torch
from torch.nn.utils.parametrize import is_parametrized

import fastrnn_bench as fb
import fastrnn_kernels as fk
from tests.compatibility import interface, modules

NIGHT = "--config config.toml --models mine --hidden-size 6 --no-bidirectional --layers 1 --phase inference"
DELAYS_MS = 40, 40, 40, 120, 120  # the fourth night's regression is accepted
DEVELOPER_PAGES = "architecture", "compiler", "internals", "kernels"


def bench(arguments, delay_ms=0):
    command = [sys.executable, "-m", "fastrnn_bench", *arguments.split()]
    environment = os.environ | {"DELAY_MS": str(delay_ms), "PYTHONDONTWRITEBYTECODE": "1"}
    return subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE, text=True).stdout


def write_runs():
    bench("run --config config.toml --out run")
    for night, delay_ms in enumerate(DELAYS_MS, start=1):
        bench(f"run {NIGHT} --out history/night{night}", delay_ms)
        if night == 4:
            bench("gate history/night4 --history history --threshold 50% --confirm --accept intended", delay_ms)
    bench("gate history/night5 --history history --rules rules.toml")
    for unneeded in (*Path().rglob("*.png"), *Path("history").rglob("samples.csv")):
        unneeded.unlink()


def write_interface():
    root = Path(fb.__file__).parents[1]
    pages = [root / "README.md", *(page for page in root.glob("docs/*.md") if page.stem not in DEVELOPER_PAGES)]
    documented = partial(interface.documented, docs="\n".join(page.read_text() for page in pages))
    description = {
        "signatures": documented(interface.signatures()),
        "commands": {name: documented(flags) for name, flags in documented(interface.commands()).items()},
        "flags of fastrnns": interface.flags_in(bench("fastrnns --help")),
        "models and presets": interface.listed_names(bench("list")),
        "columns": interface.columns(Path("run")),
    }
    Path("interface.json").write_text(interface.compact_json(description))
    for name in ("github-action-benchmark", "bencher"):
        Path(f"{name}.json").write_text(bench(f"export history/night5 --format {name}"))


def write_modules():
    torch.manual_seed(0)
    x = torch.randn(modules.T, modules.B, modules.I)
    built = {name: build() for name, build in modules.BUILDERS.items()}
    for module in built.values():
        for parameter in module.parameters():  # no parameter keeps a constant initial value, such as a gain's 1
            parameter.data += 0.1 * torch.randn_like(parameter)
    stored = {
        "x": x,
        "results": {name: modules.results(module, x) for name, module in built.items()},
        "state_dicts": {name: module.state_dict() for name, module in built.items()},
        "layouts": {layout: fk.export_weights(built[name], layout) for layout, name in modules.LAYOUTS.items()},
    }
    torch.save(stored, "tensors.pt")
    # torch refuses to pickle a parametrized module.
    torch.save({name: module for name, module in built.items() if not is_parametrized(module)}, "modules.pt")


if __name__ == "__main__":
    print(f"Writing the fixtures of {fb.__file__}")
    os.chdir(shutil.copytree(Path(__file__).with_name("inputs"), sys.argv[1]))
    write_modules()
    write_runs()
    write_interface()
