"""Each private name of torch and Triton can disappear without changing a result."""

import ast
import copy
import functools
import importlib
import re
import sys
import sysconfig
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch import nn

import fastrnn_kernels as fk
from fastrnn_kernels import _compat
from fastrnn_kernels.runtime import prepared
from tests.kernels.helpers import assert_close, assert_right, build, inputs_for, run, run_python, twin

PACKAGE = Path(fk.__file__).parent
PRIVATE_NAMES = [
    "torch._C._cuda_getCurrentRawStream",
    "torch._C._autograd._get_current_graph_task_keep_graph",
    "torch._C._autograd._top_saved_tensors_default_hooks",
    "torch._C._are_functorch_transforms_active",
    "torch._C._len_torch_dispatch_stack",
    "torch._C._dispatch_tls_is_dispatch_key_included",
    "torch._C.DispatchKey",
    "torch._C._get_fp32_precision_getter",
    "torch.autograd.forward_ad._current_level",
    "torch.compiler._is_exporting_flag",
    "torch.jit.is_tracing",
    "triton.knobs",
    "triton._C.libtriton.llvm",
]


@pytest.fixture
def without():
    """Reloads the compatibility modules while a name is missing. torch itself needs it, so it then comes back."""
    before = {module: dict(vars(module)) for module in (_compat.autograd, _compat.cuda, _compat.triton)}

    def reload(path):
        root, *middle, name = path.split(".")
        with pytest.MonkeyPatch.context() as patch:
            patch.delattr(functools.reduce(getattr, middle, importlib.import_module(root)), name, raising=False)
            for module in before:
                importlib.reload(module)

    yield reload
    for module, names in before.items():
        vars(module).update(names)


@pytest.mark.parametrize("path", PRIVATE_NAMES)
def test_the_kernels_are_right_without_a_private_name(path, without, device):
    without(path)
    module = build("tanh", 3, 16, device, num_layers=2, engine="auto")
    x, states = inputs_for(module, 2, 2)
    assert fk.explain(module, x).backend.startswith("triton")
    assert_right(module, x, states)
    gradient = torch.func.grad(lambda x, module: module(x)[0].sum())
    torch.testing.assert_close(gradient(x, module), gradient(x, twin(module)))


def test_a_call_is_the_same_without_inductor_s_allocator_and_dynamo_s_guards(device, monkeypatch):
    module = build("tanh", 3, 16, device)
    args = inputs_for(module, 2, 2)
    expected = run(module, *args)
    monkeypatch.delattr(torch._C._dynamo.guards, f"_empty_strided_{device}")
    monkeypatch.delattr(torch._C._dynamo.guards, "TensorGuards")
    prepared.prepare.cache_clear()
    assert_close(run(copy.deepcopy(module), *args), expected, 0)


def test_other_kernels_keep_the_slp_vectorizer_even_after_an_error():
    llvm = pytest.importorskip("triton._C.libtriton").llvm
    before = llvm.optimize_module
    with pytest.raises(ZeroDivisionError), _compat.triton.without_slp_vectorizer():
        raise ZeroDivisionError
    assert llvm.optimize_module is before


def test_the_helpers_for_modules_and_contexts_need_no_private_name():
    class Bare:
        pass

    _compat.autograd.release_saved_tensors(Bare())
    _compat.modules.register_weights(Bare(), [])
    assert _compat.modules.own_parameters(Bare()) == {} and _compat.modules.flattened_weights(Bare()) is None
    assert not _compat.triton.can_relaunch(Bare())
    assert _compat.triton.relauncher({(1, 1, 1): print}, (1, 1, 1)) is print
    assert _compat.modules.own_parameters(nn.Linear(1, 1)).keys() == {"weight", "bias"}


@pytest.mark.parametrize("missing", ["triton", "triton.experimental.gluon"])
def test_the_package_works_without(missing, uninterpreted):
    program = (
        f"import sys, torch; sys.modules[{missing!r}] = None\n"
        "import fastrnn_kernels as fk\n"
        "print(fk.LayerNormGRU(4, 6)(torch.zeros(5, 3, 4))[0].shape)"
    )
    finished = run_python(program)
    assert finished.stdout.strip() == "torch.Size([5, 3, 6])", finished.stderr


def test_a_missing_compiler_or_header_is_named(uninterpreted, monkeypatch, tmp_path):
    cause = _compat.triton.cannot_compile.__wrapped__
    monkeypatch.setenv("CC", sys.executable)
    monkeypatch.setattr(sysconfig, "get_path", lambda *args: str(tmp_path))
    assert "Python.h" in cause()
    (tmp_path / "Python.h").touch()
    assert cause() == ""
    monkeypatch.delenv("CC")
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "C compiler" in cause()


def test_no_other_file_uses_a_private_or_experimental_name():
    private = re.compile(r"\b(?:torch|triton)(?:\.\w+)*\.(?:_[a-zA-Z]\w*|experimental|knobs)\b")
    sources = {path.relative_to(PACKAGE): path.read_text() for path in PACKAGE.rglob("*.py")}
    assert {path.parts[0] for path, source in sources.items() if private.search(source)} == {"_compat"}


def test_both_packages_have_the_same_version():
    import fastrnn_bench

    assert fk.__version__ == fastrnn_bench.__version__


def test_kernels_that_compile_side_by_side_are_parsed_in_turn():
    """Garbage whose finalizer releases the GIL makes threads meet within `ast.parse`."""

    class Garbage:
        def __init__(self):
            self.cycle = self

        def __del__(self):
            time.sleep(0.002)

    def parse(depth):
        Garbage()
        return parse(depth - 1) if depth else len(ast.parse("x = (1, [2])\n" * 300).body)

    with _compat.triton.side_by_side(), ThreadPoolExecutor(4) as threads:
        assert list(threads.map(parse, range(8))) == [300] * 8
