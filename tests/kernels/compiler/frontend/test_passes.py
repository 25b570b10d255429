"""Each pass of the front end alone, on a graph that is recorded without Dynamo."""

import pytest
import torch
import torch.nn.functional as F
from torch import fx

from fastrnn_kernels.compiler import ir
from fastrnn_kernels.compiler.frontend.aten import graph
from fastrnn_kernels.compiler.frontend.aten.graph import Kind
from fastrnn_kernels.compiler.frontend.aten.replay import record, users_line
from fastrnn_kernels.compiler.frontend.aten.schedule import Schedule
from fastrnn_kernels.compiler.frontend.cutting import cut_step
from fastrnn_kernels.compiler.frontend.distribution import SHARED, distribute
from fastrnn_kernels.compiler.frontend.lowering import draft, indexing
from fastrnn_kernels.compiler.frontend.lowering.gather import gather
from fastrnn_kernels.compiler.frontend.lowering.indexing import Index, Partition, Selection, Split
from fastrnn_kernels.compiler.frontend.lowering.lower import lower
from fastrnn_kernels.compiler.frontend.lowering.packing import pack
from fastrnn_kernels.compiler.frontend.program import CallKind, scan_program
from fastrnn_kernels.compiler.frontend.refusal import Refusal
from fastrnn_kernels.planning.scans import Bids

B, H = 3, 4
CPU = torch.device("cpu")
W, R, BIAS = (torch.linspace(-1, 2, 2 * H * n).view(2 * H, n).squeeze(1).sin() for n in (H, H, 1))


def recorded(function):
    """The graph of `function(x, h, W, R, bias)`, which returns an output and a new state."""

    def step(*arguments):
        return [[result] for result in function(*arguments)]

    calls = fx.Graph()
    calls.output(calls.call_function(step, tuple(calls.placeholder(f"tensor_{i}") for i in range(5))))
    row = (B, H), torch.float32, CPU
    return record(fx.GraphModule({}, calls), [row], [row], [W, R, BIAS])


def lowered(function):
    step = recorded(function)
    return lower(step, step.outputs, [torch.float32])


def gated(x, h, W, R, bias):
    z, candidate = (F.linear(x, W, bias) + F.linear(h, R.tanh(), 2 * bias)).chunk(2, 1)
    return (z.sigmoid() * h + candidate,) * 2


def count(roots, op):
    return sum(node.op == op for node in draft.all_nodes(roots))


def test_recording_tells_what_each_value_depends_on():
    kinds = {value.name: value.kind for value in graph.ancestors(recorded(gated).new_states)}
    assert (kinds["tanh"], kinds["sigmoid"]) == (Kind.FIXED, Kind.RECURRENT)
    (output,) = recorded(lambda x, h, W, R, bias: (x.exp() * bias[:H], h)).outputs
    assert output.kind == Kind.SEQUENCE


def overwritten(x, h, W, R, bias):
    y = x.clone()
    left = y[:, :2]
    y.t()[1].neg_()
    y[y > 0.5] = 7
    left += bias[:2]
    return y * left.sum(), h


@pytest.mark.parametrize(
    "function",
    [
        overwritten,
        lambda x, h, W, R, bias: (F.linear(x, W, bias).view(B, 2, H).permute(2, 0, 1)[::2], h),
        lambda x, h, W, R, bias: (torch.cat([x, W]).softmax(0) @ R.T, h),
        lambda x, h, W, R, bias: (F.batch_norm(x, None, None, training=True) + x.sum() * x.std(0), h),
        lambda x, h, W, R, bias: (x.sort(0).values + x[0].expand(2, B, H), h),
    ],
)
def test_a_schedule_gives_for_all_steps_what_each_step_gives(function):
    step, xs = recorded(function), torch.randn(B, B, H, requires_grad=True)
    known = dict(zip([*step.inputs, *step.captured], [xs, W, R, BIAS], strict=True))
    (ys,) = Schedule(step.outputs, known).run(known, B)
    expected = torch.stack([function(x, None, W, R, BIAS)[0] for x in xs])
    torch.testing.assert_close(*([y, torch.autograd.grad(y.sin().sum(), xs)] for y in (ys, expected)))


@pytest.mark.parametrize(
    ("read_out", "ragged", "stored"),
    [
        (lambda h, W: h.exp(), False, "exp"),
        (lambda h, W: (h.exp() @ W.T).relu(), False, "exp"),
        (lambda h, W: (h.exp() @ W.T).relu(), True, "exp"),
        (lambda h, W: h.exp().softmax(0), False, "exp"),
        (lambda h, W: h.exp().softmax(0), True, "_softmax"),
    ],
)
def test_a_read_out_leaves_the_loop_from_its_first_costly_operator(read_out, ragged, stored):
    step = recorded(lambda x, h, W, R, bias: (read_out(h, W), h + x))
    (loop,), _ = distribute(step, {0: SHARED}, ragged)
    assert [value.name for value in loop.stored] == [stored]


@pytest.mark.parametrize("seed", range(20))
def test_an_index_follows_views_and_is_gathered_back(seed):
    torch.manual_seed(seed)
    tensor = torch.arange(2.0 * 6 * 4).view(2, 6, 4)
    base, dims, start = graph.argument(tensor, Kind.FIXED), torch.randperm(4).tolist(), seed % 2
    value = graph.permute(graph.reshape(graph.narrow(base, 2, start, 2, 1 + seed % 3 // 2), (2, 3, 2, 2)), dims)
    expected = tensor[..., start :: 1 + seed % 3 // 2][..., :2].reshape(2, 3, 2, 2).permute(dims).flatten(1)
    selection = Selection(value, indexing.whole(*expected.shape))
    while selection.value is not base:
        selection = indexing.through_view(*selection)
    assert [[row + unit for unit in selection.at.units] for row in selection.at.rows] == expected.tolist()
    assert Schedule([gather([selection], 1)], [base]).run({base: tensor}, 1)[0].equal(expected)


def test_gathering_all_parts_of_a_tensor_in_order_costs_nothing():
    value = graph.argument(W, Kind.FIXED)
    rows, units = indexing.whole(*W.shape)
    assert gather([Selection(value, Index(half, units)) for half in (rows[:H], rows[H:])], 0) is value


def test_a_partition_is_cut_where_requests_overlap():
    partition = Partition()
    partition.claim((0, 1, 2, 3))
    partition.claim((1, 2))
    with pytest.raises(Split) as split:
        partition.claim((0, 1, 2, 3))
    assert split.value.groups == [[0, 3], [1, 2]]


def test_lowering_gives_each_gate_its_own_product_and_projection():
    nodes = lowered(gated).nodes
    assert [count(nodes, op) for op in ("product", "projection", "state", "tanh")] == [2, 2, 1, 0]
    assert nodes[0] is nodes[1] and nodes[0].width == H


def test_lowering_cuts_a_state_whose_parts_differ():
    parts = lowered(lambda x, h, W, R, bias: (h, torch.cat([h[:, :1].exp(), h[:, 1:] + x[:, 1:]], 1))).state_parts
    assert parts == [[(0,), (1, 2, 3)]]


def test_lowering_refuses_a_shift_of_the_units():
    with pytest.raises(Refusal, match="reorders or repeats"):
        lowered(lambda x, h, W, R, bias: (h, h.view(B, 2, 2).transpose(1, 2).flatten(1)))


def test_packing_merges_gates_and_blocks():
    step = pack(lowered(gated), CPU, torch.float32).step
    assert (step.inputs, step.params) == ((ir.Input(H, 2),), (ir.Param(H, 2),) * 2)
    assert step.weights == (ir.Weight(H, H, gates=2),)


def test_a_projection_and_the_recurrence_that_it_feeds_are_one_chain():
    step = cut_step(recorded(gated), False, "triton", lambda *_: "", Bids())
    (chain,) = scan_program(step, CallKind((True,), True, False, False), None).chains
    assert [type(stage).__name__ for stage in chain.stages] == ["Projection", "Recurrence"]


def test_the_user_s_line_is_the_innermost_outside_the_libraries():
    frames = ("model.py", 3, "a()"), ("cell.py", 7, "self.norm(h)"), (torch.nn.functional.__file__, 9, "c()")
    stack = "".join(f'  File "{file}", line {line}, in f\n    {code}\n' for file, line, code in frames)
    assert users_line(stack) == "cell.py:7 (self.norm(h))"
