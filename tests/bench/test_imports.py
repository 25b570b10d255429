"""Imports run one way, and reach only the public names of the kernels."""

import ast

import fastrnn_kernels
from tests.bench.helpers import ROOT

PACKAGE = ROOT / "fastrnn_bench"

# Each folder, and the others that it may import.
MAY_IMPORT = {
    "cli": {"fastrnns", "measure", "models", "report", "results"},
    "fastrnns": {"measure", "models", "report", "results"},
    "measure": {"models", "results"},
    "report": {"results"},
    "models": set(),
    "results": set(),
}


def imported_names(folder):
    """Each dotted name that a file under the folder imports, or takes from `fastrnn_kernels` as an attribute."""
    for path in folder.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            match node:
                case ast.Import():
                    yield from (alias.name.split(".") for alias in node.names)
                case ast.ImportFrom():
                    yield from (f"{node.module}.{alias.name}".split(".") for alias in node.names)
                case ast.Attribute(value=ast.Name(id="fastrnn_kernels" | "fk")):
                    yield ["fastrnn_kernels", node.attr]


def test_the_benchmark_uses_only_public_names_of_the_kernels():
    used = {".".join(rest) for package, *rest in imported_names(PACKAGE) if package == "fastrnn_kernels" and rest}
    assert "convert" in used
    assert used - set(fastrnn_kernels.__all__) == set()


def test_imports_run_one_way():
    for folder, allowed in MAY_IMPORT.items():
        used = {rest[0] for package, *rest in imported_names(PACKAGE / folder) if package == "fastrnn_bench"}
        assert (used & MAY_IMPORT.keys()) - {folder} <= allowed, folder
