"""What `scan`, `Scan` and `explain` take and return."""

import collections
import copy
import pickle
import warnings

import pytest
import torch
from torch import nn

import fastrnn_kernels as fk
from tests.kernels.cells import CELLS
from tests.kernels.helpers import assert_close, run_python
from tests.kernels.scan_helpers import assert_is_the_loop, build_case, ragged, run_scan

Memory = collections.namedtuple("Memory", ["h", "c"])


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("engine", ["torch", "triton"])
def test_a_scan_is_the_loop_over_each_sequence_alone(engine, reverse, fused):
    """The other tests rely on `engine="torch"`. This one holds it, too, against a loop written out."""
    cell, xs, (h0, c0) = build_case(CELLS["nn.LSTMCell"], T=4, B=3, **fused)
    options = ragged(4, 3, fused["device"])
    xs[torch.arange(4, device=xs.device)[:, None] >= options["lengths"]] = torch.nan
    ys, (h_n, c_n) = fk.scan(cell, xs, (h0, c0), reverse=reverse, engine=engine, **options)
    for row, length in enumerate(options["lengths"].tolist()):
        h, c = h0[row], c0[row]
        for t in reversed(range(length)) if reverse else range(length):
            h, c = cell(xs[t, row], (0 * h, 0 * c) if options["resets"][t, row] else (h, c))
            torch.testing.assert_close(ys[t, row], h)
        torch.testing.assert_close((h_n[row], c_n[row]), (h, c))
        assert not ys[length:, row].any()
    ys.sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in cell.parameters())


def test_a_read_out_of_the_padding_spoils_no_gradient(fused):
    scale = torch.ones(4, 4, **fused, requires_grad=True)

    def cell(x, h):
        h = (h + x).sigmoid()
        return (h @ scale).log() @ scale, h

    ys, _ = fk.scan(cell, torch.randn(3, 2, 4, **fused), torch.zeros(2, 4, **fused), lengths=[3, 1], engine="triton")
    assert torch.autograd.grad(ys.sum(), scale)[0].isfinite().all() and not ys[1:, 1].any()


def test_results_are_nested_as_the_cell_nests_them(fused):
    def cell(x, state):
        h, c = state["memory"]
        return {"sum": h + x["a"], "pair": [c, x["b"]]}, {"extra": state["extra"] * 2, "memory": Memory(c, h)}

    xs = {"a": torch.randn(3, 2, 4, **fused), "b": torch.arange(6, device=fused["device"]).view(3, 2)}
    state = {"memory": Memory(*torch.randn(2, 2, 4, **fused)), "extra": torch.ones(2, 1, **fused)}
    ys, last = fk.scan(cell, xs, state, engine="triton")
    torch.testing.assert_close((ys, last), fk.scan(cell, xs, state, engine="torch"))
    assert isinstance(last["memory"], Memory) and ys["pair"][1].dtype == torch.int64 and (last["extra"] == 8).all()


def test_the_results_may_be_changed_in_place(fused):
    def cell(x, h):
        new = (h + x).tanh()
        return (new, new, x), new

    xs, state = torch.randn(3, 2, 4, **fused), torch.randn(2, 4, **fused)
    with torch.no_grad():
        (first, *others), last = fk.scan(cell, xs, state, engine="triton")
        before = copy.deepcopy((others[0], last, xs, state))
        first.zero_(), others[1].zero_()
    torch.testing.assert_close((others[0], last, xs, state), before)


def test_the_layer_with_the_batch_first(fused):
    cell, xs, state = build_case(CELLS["nn.GRUCell"], T=3, B=2, **fused)
    options = ragged(3, 2, fused["device"])
    layer = fk.Scan(cell, batch_first=True, reverse=True, engine="triton")
    ys, last = layer(xs.transpose(0, 1), state, options["lengths"], options["resets"].T)
    torch.testing.assert_close(
        (ys.transpose(0, 1), last), fk.scan(cell, xs, state, reverse=True, engine="torch", **options)
    )
    assert list(layer.state_dict()) == [f"cell.{name}" for name in cell.state_dict()]
    torch.testing.assert_close(
        pickle.loads(pickle.dumps(layer))(xs.transpose(0, 1), state), layer(xs.transpose(0, 1), state)
    )


def test_an_empty_batch_gives_empty_results(fused):
    ys, last = fk.scan(*build_case(CELLS["nn.GRUCell"], B=0, **fused), engine="triton")
    assert (ys.shape, last.shape) == ((3, 0, 12), (0, 12))


@pytest.mark.parametrize("H", [1, 17])
def test_a_single_step_row_and_unit(H, fused):
    assert_is_the_loop(*build_case(CELLS["peephole"], T=1, B=1, I=1, H=H, **fused))


def test_explain_and_the_source_of_a_fused_cell(device):
    cell, xs, state = build_case(CELLS["peephole"], device=device, dtype=torch.float32)
    assert fk.explain(fk.Scan(cell), xs, state).backend.startswith("triton")
    assert fk.explain(fk.Scan(cell, engine="torch"), xs, state) == ("torch-loop", 'engine="torch" asks for the loop')
    source = fk.Scan(cell).triton_source(xs, state)
    compile(source, "cell", "exec")
    assert "sigmoid" in source

    cell, xs, state = build_case(CELLS["peephole"], device=device)
    assert fk.explain(fk.Scan(cell), xs, state) == ("cuda-graph", "the kernels have no torch.float64")
    with pytest.raises(RuntimeError, match="no Triton code: the kernels have no"):
        fk.Scan(cell).triton_source(xs, state)


@pytest.mark.slow
def test_another_process_generates_the_same_source_and_so_finds_the_kernels_on_disk(device):
    program = (
        "import torch, fastrnn_kernels as fk\n"
        "from tests.kernels import cells, scan_helpers\n"
        "for name in 'slstm', 'predictor', 'lif_boxcar', 'cfc_backbone':\n"
        f"    cell, *arguments = scan_helpers.build_case(cells.CELLS[name], device={device!r}, dtype=torch.float32)\n"
        "    print(fk.Scan(cell).triton_source(*arguments))"
    )
    first, second = (run_python(program, PYTHONHASHSEED=seed) for seed in "12")
    assert "sigmoid" in first.stdout and first.stdout == second.stdout, first.stderr


def test_on_a_cpu_a_scan_is_the_loop_and_does_not_warn(uninterpreted):
    cell, xs, state = build_case(CELLS["peephole"], dtype=torch.float32)
    with warnings.catch_warnings(action="error"):
        assert_close(run_scan(cell, xs, state, engine="auto"), run_scan(cell, xs, state, engine="torch"), 0)
    assert "need a GPU" in fk.explain(fk.Scan(cell), xs, state).reason
    with pytest.raises(RuntimeError, match="need a GPU"):
        fk.scan(cell, xs, state, engine="triton")


@pytest.mark.slow
def test_on_a_cpu_a_scan_does_not_import_dynamo(uninterpreted):
    program = (
        "import sys, torch, fastrnn_kernels as fk\n"
        "fk.scan(torch.nn.RNNCell(2, 3), torch.zeros(4, 1, 2), torch.zeros(1, 3))\n"
        "print('torch._dynamo' in sys.modules)"
    )
    finished = run_python(program)
    assert finished.stdout.strip() == "False", finished.stderr


XS, STATE = torch.zeros(3, 2, 4), torch.zeros(2, 4)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"state": 0.0}, TypeError, "the state must be a tensor, .* got float"),
        ({"state": None, "resets": torch.zeros(3, 2, dtype=torch.bool)}, ValueError, "this call has none"),
        ({"xs": None}, ValueError, "without xs, steps must be an integer of 0 or more, got None"),
        ({"xs": None, "steps": -1}, ValueError, "got -1"),
        ({"steps": 4}, ValueError, "steps is 4, but xs has 3"),
        ({"xs": [1.0, 2.0]}, TypeError, r"xs must be a tensor, .* got \[float, float\]"),
        ({"xs": nn.utils.rnn.pack_sequence([XS[0]])}, TypeError, "PackedSequence"),
        ({"xs": (XS, XS[:2])}, ValueError, r"the same T, got \[\[3, 2, 4\], \[2, 2, 4\]\]"),
        ({"xs": XS[:, 0, 0], "lengths": [1, 1]}, ValueError, r"must be \[T, B, ...\]"),
        ({"state": STATE[None], "lengths": [1, 1]}, ValueError, r"start with the batch of 2, got shape \[1, 2, 4\]"),
        ({"state": STATE.to("meta")}, RuntimeError, "one device"),
        ({"lengths": [4, 1]}, ValueError, "lengths"),
        ({"lengths": [1]}, ValueError, "lengths"),
        ({"resets": torch.zeros(3, 2)}, TypeError, "resets must be a bool tensor"),
        ({"resets": torch.zeros(2, 3, dtype=torch.bool)}, ValueError, r"resets must have shape \[3, 2\]"),
        ({"engine": "cuda"}, ValueError, "engine"),
        ({"engine": ["auto"]}, ValueError, "engine"),
        ({"cell": lambda x, h: None, "engine": "torch"}, TypeError, "it returned None"),
    ],
)
def test_bad_arguments_are_named(arguments, error, message):
    with pytest.raises(error, match=message):
        fk.scan(**{"cell": torch.add, "xs": XS, "state": STATE} | arguments)


def test_the_layer_checks_its_arguments():
    with pytest.raises(TypeError, match="a module or a function as its cell, got int"):
        fk.Scan(4)
    with pytest.raises(ValueError, match="engine"):
        fk.Scan(torch.add, engine="cuda")
