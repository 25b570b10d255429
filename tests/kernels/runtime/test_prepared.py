"""A pass is prepared once, and then serves any tensors and any length."""

import gc
import operator
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

import fastrnn_kernels as fk
from fastrnn_kernels.runtime import gemm, prepared
from tests.kernels.engines.awkward_cells import AWKWARD
from tests.kernels.engines.test_accuracy import PAIRWISE, first_quick, prepare
from tests.kernels.helpers import as_state, assert_right, build, flat, inputs_for, run
from tests.kernels.scan_helpers import build_case, run_scan


def preparations():
    return prepared.prepare.cache_info().misses


def afresh(function, *args, **kwargs):
    prepared.prepare.cache_clear()
    return function(*args, **kwargs)


def assert_same(results, expected):
    torch.testing.assert_close(results, expected, rtol=0, atol=0)


@pytest.mark.parametrize("index", first_quick(range(len(PAIRWISE)), 11))
def test_a_pass_prepared_for_other_tensors_and_another_length_gives_the_same_bits(index, device):
    case = PAIRWISE[index]
    if device == "cpu" and index % 5:
        pytest.skip("the interpreter takes every fifth case")
    even = case["width"] == "even"
    T, *sizes = (20, 32, 128, 256 if even else 650) if device == "cuda" else (2, 2, 3, 16 if even else 5)
    (other, other_args, other_call), (module, args, call) = (prepare(case, n, *sizes, device) for n in (T + 1, T))
    run(other, *other_args, **other_call)
    count = preparations()
    results = run(module, *args, **call)
    assert preparations() == count > 0
    assert_same(results, afresh(run, module, *args, **call))


@pytest.mark.parametrize("engine", ["streamed", "stepwise"])
def test_one_pass_serves_lengths_on_both_sides_of_the_padding_threshold(engine, device, force_engine, monkeypatch):
    force_engine(engine)
    for threshold, value in ("WORK", 1), ("ROWS", 6), ("USES", 1):
        monkeypatch.setattr(gemm, f"MIN_PADDED_{threshold}", value)
    module = build("gru", 3, 5, device)
    for T in 2, 3, 1:
        assert_right(module, *inputs_for(module, T, 2))
    assert preparations() == 2


def test_a_scan_is_not_prepared_again_for_a_new_length(device):
    for T in 2, 3:
        arguments = build_case(AWKWARD["reset_first_gru"], T, 2, 3, 8, device, torch.float32)
        torch.testing.assert_close(run_scan(*arguments), run_scan(*arguments, engine="torch"), rtol=3e-5, atol=3e-5)
        assert preparations() == 2


def test_a_pass_serves_only_calls_like_its_own(device):
    module = build("lstm", 3, 5, device)
    x, (h, c) = inputs_for(module, 2, 2)
    calls = [
        {"x": x, "states": [h, c]},
        {"x": x[:, :1], "states": [h[:, :1], c[:, :1]]},
        {"x": x, "states": [h, c], "uses": "y"},
        {"x": x},
        {"x": x, "lengths": [1, 2]},
    ]
    expected = [afresh(run, module, **call) for call in calls]
    assert_same([run(module, **call) for call in calls], expected)
    module.weight_ih_l0.requires_grad_(False)
    assert_same(run(module, x), afresh(run, module, x))
    wider = build("lstm", 4, 5, device)
    wider.weight_ih_l0.requires_grad_(False)
    assert_right(wider, inputs_for(wider, 2, 2)[0])


def test_annealing_zoneout_prepares_no_new_pass(device):
    module = build("tanh", 3, 16, device)
    for rate in 0.5, 0.25:
        module.zoneout = rate
        module(inputs_for(module, 2, 2)[0])
    assert preparations() == 1


def test_one_tensor_for_both_states_is_not_taken_for_the_rule(device):
    module = build("lstm", 3, 16, device)
    x, (h, c) = inputs_for(module, 2, 2)
    with torch.no_grad():
        module(x, (h, h))
        assert_same(flat(module(x, (h, c))), flat(afresh(module, x, (h, c))))


def test_a_retained_graph_keeps_its_saved_tensors_after_passes_that_overwrote_theirs(device):
    module = build("gru", 3, 16, device)
    x = inputs_for(module, 2, 2)[0].requires_grad_()
    (expected,) = torch.autograd.grad(module(x)[0].sum(), x)
    loss = module(x)[0].sum()
    for retain in True, True, False:
        assert_same(torch.autograd.grad(loss, x, retain_graph=retain)[0], expected)


def test_single_steps_share_a_pass_but_not_their_results(device):
    module = build("lstm", 3, 16, device, num_layers=2)
    x, states = inputs_for(module, 3, 2)

    def decode(call):
        results = [(None, as_state(states))]
        for one in x.split(1):
            results.append(call(module, one, results[-1][1]))
        return results[1:]

    with torch.inference_mode():
        assert fk.explain(module, x[:1]).backend == "triton-single"
        results = decode(operator.call)
        assert preparations() == 1
        assert_same(results, decode(afresh))


def test_a_dispatch_mode_sees_a_pass_as_one_operator(device):
    class Listing(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            seen.append(operator)
            return operator(*args, **(kwargs or {}))

    module = build("gru", 3, 16, device)
    x, _ = inputs_for(module, 2, 2)
    module(x)
    seen = []
    with Listing():
        module(x)
    assert torch.ops.fastrnn_kernels.forward.default in seen and torch.ops.aten.empty_strided.default not in seen


def test_a_prepared_pass_keeps_no_tensor_alive(device):
    module = build("ln_lstm", 3, 5, device, num_layers=2, bidirectional=True)
    x, states = inputs_for(module, 2, 2)
    tensors = [x, *states, *module.parameters(), *run(module, x, states).values()]
    storages = [weakref.ref(tensor.untyped_storage()) for tensor in tensors]
    del module, x, states, tensors
    gc.collect()
    assert prepared.prepare.cache_info().currsize == 2 and not any(storage() is not None for storage in storages)


def test_a_run_frees_each_tensor_after_its_last_use():
    watched, alive = [], []

    def chain(builder):
        _, given = builder.inputs
        twice = builder.call(torch.mul, given, 2)
        builder.call(lambda tensor: watched.append(weakref.ref(tensor)), twice)
        first, second = builder.call_and_unpack(2, Tensor.chunk, builder.call(torch.add, twice, builder.T), 2)
        builder.call(lambda _: alive.append([tensor() is not None for tensor in watched]), first)
        return [second, None]

    for T in 1, 5:
        tensors = [torch.empty(0), torch.arange(2)]
        watched[:] = map(weakref.ref, tensors)
        assert prepared.run(chain, (), tensors, T) == [2 + T, None]
    assert preparations() == 1 and alive == [[False] * 3] * 2


def test_a_loop_keeps_its_tensors_until_its_last_step():
    def weighted_sum(builder):
        (x,) = builder.inputs
        total, doubled = builder.zeros((), torch.int64), builder.call(torch.mul, x, 2)
        with builder.each_step() as step:
            builder.call(Tensor.add_, total, builder.call(torch.mul, doubled, step))
        return [total]

    assert [prepared.run(weighted_sum, (), [torch.tensor(3)], T) for T in (1, 4)] == [[0], [6 * (1 + 2 + 3)]]


def test_deterministic_mode_fills_the_tensors_of_a_pass_that_ran_before_it(request):
    def unwritten(builder):
        return [builder.empty((builder.T, 2, 3), torch.float32), builder.empty((5,), torch.float16)]

    prepared.run(unwritten, (), [torch.empty(0)], 4)
    request.getfixturevalue("poisoned_memory")
    sequence, row = prepared.run(unwritten, (), [torch.empty(0)], 4)
    assert sequence.shape == (4, 2, 3) and sequence.isnan().all() and row.isnan().all()


def test_threads_in_the_middle_of_one_pass_do_not_share_its_values():
    barrier = threading.Barrier(3, timeout=60)

    def scaled(builder):
        product = builder.call(torch.mul, builder.inputs[0], builder.T)
        builder.call(barrier.wait)
        return [builder.call(torch.add, product, builder.inputs[0])]

    prepared.prepare(scaled, (), (True,), -1, False)
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda n: prepared.run(scaled, (), [torch.tensor(n)], n), [1, 2, 3]))
    assert results == [[2], [6], [12]] and preparations() == 1
