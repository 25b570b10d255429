import pytest
import torch
from torch.nn import functional

from fastrnn_kernels.compiler import ir
from fastrnn_kernels.compiler.frontend import Refusal, trace_step

from ...helpers import run_python
from ...interpreter import run_steps

T, B, H, P = 3, 2, 6, 4


def lstm(inputs, states, params):
    (wx, kept), (h, c), (weight, gain, bias, projection) = inputs, states, params
    rh = functional.linear(h, weight)
    rh = rh if gain is None else functional.layer_norm(rh, gain.shape, gain, bias)
    i, f, g, o = (wx + rh).chunk(4, 1)
    c = f.sigmoid() * c + i.sigmoid() * g.tanh()
    new = o.sigmoid() * c.tanh()
    new = new if projection is None else functional.linear(new, projection)
    return new if kept is None else torch.where(kept, h, new), c


def gru(inputs, states, params):
    (x_r, x_z, x_n), (h_r, h_z, h_n) = inputs[0].chunk(3, 1), functional.linear(states[0], *params).chunk(3, 1)
    n = (x_n + (x_r + h_r).sigmoid() * h_n).tanh()
    return (n + (x_z + h_z).sigmoid() * (states[0] - n),)


def indrnn(inputs, states, params):
    h = (inputs[0] + params[0] * states[0]).relu()
    return (h, 2 * h), (h,)


# The function, the widths of its inputs and states, and the shapes of its params.
CASES = {
    "lstm": (lstm, [4 * H, None], [H, H], [(4 * H, H), None, None, None]),
    "zoneout": (lstm, [4 * H, bool], [H, H], [(4 * H, H), None, None, None]),
    "norm": (lstm, [4 * H, None], [H, H], [(4 * H, H), (4 * H,), (4 * H,), None]),
    "projected": (lstm, [4 * H, None], [P, H], [(4 * H, P), None, None, (P, H)]),
    "gru": (gru, [3 * H], [H], [(3 * H, H), (3 * H,)]),
    "indrnn": (indrnn, [H], [H], [(H,)]),
}


def traced(name):
    def normal(*shape):
        return torch.randn(shape, dtype=torch.float64, requires_grad=True)

    function, inputs, states, params = CASES[name]
    inputs = [normal(T, B, H) > 0 if width is bool else width and normal(T, B, width) for width in inputs]
    states, params = [normal(B, width) for width in states], [shape and normal(*shape) for shape in params]
    return *trace_step(function, rows(inputs, 0), states, params), function, inputs, states, params


def rows(inputs, t):
    return [None if x is None else x[t] for x in inputs]


@pytest.mark.parametrize("name", CASES)
def test_the_step_computes_what_the_function_does(name):
    step, sources, function, inputs, states, params = traced(name)
    given = (
        [inputs[i] for i in sources.inputs],
        [params[i] for i in sources.params],
        [params[i] for i in sources.weights],
    )
    dtypes = {"output_dtypes": [torch.float64] * len(step.outputs), "state_dtypes": [torch.float64] * len(states)}
    _, found = run_steps(step, *given, states, T=T, dtype=torch.float64, **dtypes)
    expected = states
    for t in range(T):
        expected = function(rows(inputs, t), expected, params)
        expected = expected[1] if name == "indrnn" else expected
    torch.testing.assert_close(found, list(expected))
    leaves = [x for x in [*inputs, *states, *params] if x is not None and x.requires_grad]
    torch.testing.assert_close(*(torch.autograd.grad(sum(x.sum() for x in last), leaves) for last in (found, expected)))


def test_the_tensors_keep_the_layouts_in_which_they_were_given():
    step = traced("norm")[0]
    assert step.inputs == (ir.Input(H, 4),)
    assert step.params == (ir.Param(H, 4),) * 2
    assert step.weights == (ir.Weight(H, H, 4),)
    assert [node.op for node in ir.topological_order(step.new_states)].count("moments") == 1
    assert traced("projected")[0].weights == (ir.Weight(P, H, 4), ir.Weight(H, P, 1))


def test_a_weight_in_another_layout_is_refused():
    with pytest.raises(Refusal, match="not a given matrix"):
        trace_step(lambda _, states, params: (states[0] @ params[0],), [], [torch.empty(B, H)], [torch.empty(H, H)])


def test_tracing_does_not_import_dynamo():
    program = f"import sys, {__name__} as tests; tests.traced('norm'); print('torch._dynamo' in sys.modules)"
    assert run_python(program).stdout == "False\n"
