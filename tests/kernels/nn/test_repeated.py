"""A call that skips the checks does what it would have done with them."""

from contextlib import ExitStack
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad, graph
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.flop_counter import FlopCounterMode

import fastrnn_kernels as fk
from fastrnn_kernels import _compat, executor
from fastrnn_kernels.nn import recurrent, repeated
from fastrnn_kernels.planning import planner
from tests.kernels.helpers import assert_close, build, flat, inputs_for


def setting(name, value):
    return lambda case: setattr(case.module, name, value)


def weight(change):
    return lambda case: setattr(case.module, "weight_hh_l1", nn.Parameter(change(case.module.weight_hh_l1.detach())))


def argument(name, change):
    return lambda case: setattr(case, name, change(getattr(case, name)))


def within(make):
    return lambda case: case.stack.enter_context(make(case.x.device.type))


CHANGES = {
    "engine": setting("engine", "torch"),
    "no engine": setting("engine", "fast"),
    "batch_first": setting("batch_first", True),
    "dropconnect": setting("dropconnect", 0.5),
    "zoneout": setting("zoneout", 0.5),
    "dropout": setting("dropout", 0.5),
    "every state": setting("return_state_sequence", True),
    "no bias": setting("bias_hh_l0", None),
    "weight": weight(torch.ones_like),
    "weight's dtype": weight(torch.Tensor.half),
    "weight's shape": weight(lambda w: w[1:]),
    "weight's device": weight(lambda w: w.to("meta")),
    "frozen layer": lambda case: case.module.weight_hh_l0.requires_grad_(False),
    "frozen module": lambda case: case.module.requires_grad_(False),
    "one step": argument("x", lambda x: x[:1]),
    "no steps": argument("x", lambda x: x[:0]),
    "batch": argument("x", lambda x: x[:, :1]),
    "width": argument("x", lambda x: x[..., 1:]),
    "packed": argument("x", lambda x: pack_padded_sequence(x, [2, 3], enforce_sorted=False)),
    "unbatched": argument("x", lambda x: x[0]),
    "dtype": argument("x", torch.Tensor.double),
    "no state": argument("hx", lambda hx: None),
    "list": argument("hx", list),
    "one state": argument("hx", lambda hx: hx[0]),
    "one state twice": argument("hx", lambda hx: hx[:1] * 2),
    "None as c": argument("hx", lambda hx: (hx[0], None)),
    "state's shape": argument("hx", lambda hx: (hx[0], hx[1][:1])),
    "no_grad": within(lambda device: torch.no_grad()),
    "inference_mode": within(lambda device: torch.inference_mode()),
    "autocast": within(torch.autocast),
    "tangents": within(lambda device: forward_ad.dual_level()),
    "dispatch mode": within(lambda device: FlopCounterMode(display=False)),
    "hooks": within(lambda device: graph.save_on_cpu()),
    "export": within(lambda device: mock.patch.object(_compat.autograd, "is_exporting", lambda: True)),
    "precision": within(lambda device: mock.patch.object(planner, "precision", lambda *args: "tf32")),
}


def outcome(case):
    """The route, and the error or what the executor is given."""
    torch.manual_seed(0)
    with mock.patch.object(executor, "run", side_effect=StopIteration) as run, fk.record_routes() as routes:
        try:
            case.module(case.x, case.hx)
        except StopIteration:
            program, plans, tensors, T = run.call_args.args
            return (
                routes,
                program,
                plans and plans.conditions,
                T,
                [x if x is None else (x.dtype, x.tolist()) for x in tensors],
            )
        except (RuntimeError, TypeError, ValueError) as error:
            return routes, repr(error)
    return routes


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_two_calls_is_seen(change, device):
    module = build("lstm", 3, 16, device, num_layers=2)
    x, states = inputs_for(module, 3, 2)
    with ExitStack() as stack:
        case = SimpleNamespace(module=module, x=x, hx=tuple(states), stack=stack)
        before = outcome(case)
        with mock.patch.object(recurrent, "read_call", side_effect=AssertionError):
            assert outcome(case) == before
        CHANGES[change](case)
        second, third = outcome(case), outcome(case)
        repeated._checked.clear()
        assert second == third == outcome(case)


def test_batch_first_may_be_any_false_value(device):
    module, x = build("gru", 3, 16, device), torch.randn(1, 2, 3, device=device)
    module.batch_first = None
    torch.testing.assert_close(module(x), module(x))


def test_other_packed_lengths_skip_the_checks_and_get_the_same_results(device):
    module = build("gru", 3, 16, device, batch_first=True)
    x, h = torch.randn(3, 3, 3, device=device), torch.randn(1, 3, 16, device=device)
    first, second = (pack_padded_sequence(x, lengths, enforce_sorted=False) for lengths in ([1, 1, 1], [1, 3, 2]))
    expected = module(second, h)
    repeated._checked.clear()
    module(first, h)
    with mock.patch.object(recurrent, "read_call", side_effect=AssertionError):
        results = module(second, h)
    assert type(results[0]) is type(second)
    torch.testing.assert_close(results, expected, rtol=0, atol=0)
    with pytest.raises(RuntimeError, match="Expected hidden size"):
        module(pack_padded_sequence(x[:, :2], [2, 1]), h)


def test_similar_lengths_share_their_plans(device):
    module, found = build("gru", 3, 16, device), []
    for T in 97, 104, 105:
        with mock.patch.object(executor, "run", side_effect=StopIteration) as run, pytest.raises(StopIteration):
            module(torch.empty(T, 2, 3, device=device))
        found.append(run.call_args.args[1])
    assert found[0] is found[1] is not found[2]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("transform", [torch.func.vjp, *filter(None, [getattr(torch.jit, "trace", None)])])
def test_a_transform_is_seen_although_it_has_none_of_the_tensors(transform, device):
    module, x = build("gru", 3, 16, device).requires_grad_(False), torch.randn(1, 2, 3, device=device)
    module(x)
    with pytest.raises(RuntimeError, match="cannot serve this call"):
        transform(lambda scale: scale * module(x)[0], torch.ones((), device=device))


@pytest.mark.parametrize(("name", "batch_first"), [("lstm", False), ("gru", True)])
def test_a_new_length_skips_the_checks_and_gets_the_same_results(name, batch_first, device):
    module = build(name, 3, 16, device, batch_first=batch_first)
    x = torch.randn(2, 2, 3, device=device)
    expected = flat(module(x))
    repeated._checked.clear()
    module(x.narrow(int(batch_first), 0, 1))
    with mock.patch.object(recurrent, "read_call", side_effect=AssertionError):
        assert_close(flat(module(x)), expected, 0)
