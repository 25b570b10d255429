"""Each pass of the back end by itself. No kernel runs here."""

import itertools
import math

import pytest
import torch

from fastrnn_kernels.compiler import interpreter, ir
from fastrnn_kernels.compiler.backend import compile_cell, saving, schedule, supports
from fastrnn_kernels.compiler.backend.builder import Builder
from fastrnn_kernels.compiler.backend.gradient import differentiate
from fastrnn_kernels.compiler.backend.layout import Layout
from fastrnn_kernels.compiler.ir import Node
from tests.kernels.compiler.backend.steps import (
    H,
    block,
    f,
    gates,
    normalised,
    one_gate,
    reset_first_gru,
    signature_of,
    state,
)
from tests.kernels.helpers import problem_of

NUMBERS = [-2.5, -1.0, -0.3, 0.0, 0.5, 1.0, 2.0]


def layout_of(step, **options):
    signature = signature_of(step, **options)
    return Layout(step, differentiate(step, signature.input_needs_grad, signature.param_needs_grad), signature)


def evaluate(results, inputs):
    """The values of these nodes in fp64, given one step of each input."""
    results = tuple(Builder().broadcast(node, inputs[0].shape[1]) if not node.width else node for node in results)
    step = ir.Step((), (), (), results[:1], results)
    ys, _ = interpreter.run_steps(step, [x[None] for x in inputs], [], [], inputs[:1], T=1, dtype=torch.float64)
    return [y[0] for y in ys]


def assert_gradient_is_torch_s(result, inputs):
    """The result is a function of the inputs, each of which is one block or a column."""
    specs = tuple(ir.Input(x.shape[1] * (x.shape[1] > 1)) for x in inputs)
    graph = differentiate(ir.Step(specs, (), (), (state(0, result.width),), (result,)), [True] * len(inputs), [])
    arriving = torch.randn(len(inputs[0]), result.width, dtype=torch.float64)
    seeds = {
        node: block(len(inputs), 0, node.width)
        for node in ir.topological_order(graph.backward)
        if node.op == "d_output"
    }
    derived = evaluate(Builder().copy([d for (d,) in graph.d_inputs], seeds), [*inputs, arriving])
    leaves = [x.clone().requires_grad_() for x in inputs]
    expected = torch.autograd.grad(evaluate([result], leaves), leaves, arriving, materialize_grads=True)
    for ours, theirs in zip(derived, expected, strict=True):
        torch.testing.assert_close(ours[:, : theirs.shape[1]], theirs, equal_nan=True)


def test_equal_values_become_one_node():
    first, second = Builder().copy([f("tanh", f("add", state(), 1)), f("tanh", f("add", state(), 1))], {})
    assert first is second


def test_numbers_that_only_compare_equal_stay_apart():
    zero, negative_zero, true, one = Builder().copy(map(ir.constant, [0.0, -0.0, True, 1.0]), {})
    assert zero is not negative_zero and true is not one


@pytest.mark.parametrize(("is_users", "has_gate"), [(False, False), (True, False), (True, True)])
def test_two_biases_are_added_to_each_other_first_unless_a_user_s_sum_has_no_product(is_users, has_gate):
    terms = block(), gates(state(), 0, 1)[0] if has_gate else state()
    (total,) = Builder(is_users).copy([f("add", *(f("add", x, block(n, op="param")) for n, x in enumerate(terms)))], {})
    assert (total.args[0].args[1].op == "add") == (has_gate or not is_users)


@pytest.mark.parametrize("exponent", [-2, -1, -0.5, 0.5, 1, 2, 3, 4])
def test_a_small_power_needs_no_logarithm(exponent):
    (power,) = Builder().copy([f("pow", block(), exponent)], {})
    x = torch.rand(2, H, dtype=torch.float64) + 0.5
    assert all(node.op != "pow" for node in ir.topological_order([power]))
    torch.testing.assert_close(evaluate([power], [x])[0], x**exponent)


@pytest.mark.parametrize("op", [op for arity in (1, 2) for op in ir.ARITHMETIC[arity].split() if op != "to_float"])
def test_each_operator_has_torch_s_gradient(op):
    inputs = torch.tensor([*itertools.product(NUMBERS, repeat=ir.POINTWISE[op])], dtype=torch.float64).T[:, None]
    assert_gradient_is_torch_s(f(op, *(block(n, 0, x.shape[1]) for n, x in enumerate(inputs))), list(inputs))


def test_the_gradient_through_columns_and_norms_of_two_widths():
    wide, narrow, column = block(0), block(1, 0, 5), block(2, 0, 0)
    moments = Node("moments", (narrow, f("sin", narrow)))
    scale = f("mul", Node("item", (moments,), 1), f("sigmoid", column))
    result = f("add", f("mul", normalised(f("tanh", wide)), scale), Node("row_sum", (f("exp", narrow), wide)))
    assert_gradient_is_torch_s(result, [torch.randn(3, width, dtype=torch.float64) for width in (H, 5, 1)])


def test_a_custom_gradient_and_a_detached_value():
    x, cotangent = block(), Node("cotangent", width=H)
    surrogate = ir.CustomGradient(cotangent, (f("div", cotangent, f("add", f("abs", x), 1)),))
    spike = Node("custom", (f("to_float", f("gt", x, 0)), x), surrogate, H)
    assert_gradient_is_torch_s(f("mul", spike, Node("detach", (x,), None, H)), [torch.randn(3, H, dtype=torch.float64)])


def test_an_input_that_needs_no_gradient_costs_no_exchange():
    new = f("mul", state(), block(0, 0, 0))
    step = ir.Step((ir.Input(0),), (), (), (new,), (new,))
    assert [compile_cell(step, signature_of(step, needs_grad=needed)).gathers for needed in (False, True)] == [0, 1]


def test_independent_exchanges_share_a_stage():
    (a,), (b,) = gates(state(0), 0, 1), gates(state(1), 1, 1)
    sums = [Node("row_sum", (value,)) for value in (a, b, f("add", a, b))]
    first, second = schedule.stages(sums)
    assert [node.attr for node in schedule.products(first)] == [0, 1]
    assert schedule.gathers(second) == [sums[:2], sums[2:]]


def test_an_lstm_saves_its_four_sums_over_wx_and_c_in_fp32():
    cell = problem_of("lstm", 64, "bf16").cell
    stored = sorted((cell.buffers[slot.tensor].dtype.itemsize, slot.tensor == 0) for slot in cell.stored.items)
    assert stored == [(2, True)] * 4 + [(4, False)]
    assert cell.gradient_sequences == (0,) and cell.sums_width == 4 * 64


def test_a_value_is_saved_after_its_mean_is_taken_off():
    saved = layout_of(one_gate(normalised)).saved
    assert sorted(node.op for node in saved) == ["item", "sub"]


def test_a_comparison_is_recomputed_from_a_saved_number():
    (saved,) = layout_of(one_gate(lambda x: f("where", f("gt", x, 1), x, 0))).saved
    assert saved.op == "add"


def test_a_value_that_only_the_gradient_has_is_saved_in_fp32():
    step = one_gate(lambda x: f("log1p", x))
    graph = differentiate(step, [True], [])
    dtypes = saving.storage_dtypes(graph, torch.float16, [torch.float16], [])
    (slope,) = saving.residuals(graph.backward)
    assert (dtypes[slope], dtypes[slope.args[1].args[0]]) == (torch.float32, torch.float16)


def test_products_share_the_gradient_of_the_input_that_they_are_added_to():
    layout = layout_of(reset_first_gru())
    (sequence,) = layout.input_gradients
    assert [product.gradient for product in layout.products] == [(sequence, 0, 2 * H), (sequence, 2 * H, 3 * H)]
    assert [product.state for product in layout.products] == [0, -1]


def test_the_caller_s_input_is_never_overwritten():
    layout = layout_of(reset_first_gru())
    assert all(slot.tensor != 0 for slot in [*layout.stored.values(), *layout.gradients])


def test_dependent_products_are_stages_in_both_passes():
    step = reset_first_gru()
    cell = compile_cell(step, signature_of(step))
    assert (cell.forward_stages, cell.backward_stages) == (((0,), (1,)), ((1,), (0,)))
    gradient, finish = cell.source.split("def gradient")[1].split("def finish")
    assert "finish_matmul_bwd(pending_1" in gradient and "finish_matmul_bwd(pending_0" in finish


def test_equal_steps_are_one_cell_and_others_are_not():
    scaled = [one_gate(lambda x, factor=factor: f("mul", x, factor)) for factor in (2, 2, math.inf)]
    first, same, other = (compile_cell(step, signature_of(step)) for step in scaled)
    assert first is same and first.digest != other.digest


def test_a_product_in_a_custom_gradient_is_refused():
    cotangent = Node("cotangent", width=H)
    new = Node("custom", (state(), state()), ir.CustomGradient(cotangent, (gates(cotangent, 0, 1)[0],)), H)
    assert not supports(ir.Step((), (), (ir.Weight(H, H, 1),), (new,), (new,)))
    assert supports(reset_first_gru())
