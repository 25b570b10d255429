"""A pass that is replayed does what it would have done."""

import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import fastrnn_kernels as fk
from fastrnn_kernels.runtime import gemm, recorder, replay
from tests.kernels.engines.test_accuracy import PAIRWISE, prepare
from tests.kernels.helpers import as_state, build, flat, inputs_for, run


@pytest.fixture
def replays(monkeypatch):
    """Every pass is recorded at its first run. The list gets the name of each that is replayed."""
    made, record = [], recorder.record

    def counted(function, tensors):
        results, again = record(function, tensors)
        return results, lambda tensors: made.append(function.func.__name__) or again(tensors)

    monkeypatch.setattr(replay, "RECORDED_RUN", 1)
    monkeypatch.setattr(recorder, "record", counted)
    return made


def directly(function, *args, **kwargs):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(replay, "_is_observed", lambda: True)
        return function(*args, **kwargs)


def doubled(tensors):
    return [2 * tensors[0]]


def assert_same(results, expected):
    torch.testing.assert_close(results, expected, rtol=0, atol=0)


@pytest.mark.parametrize("index", range(len(PAIRWISE)))
def test_a_replay_on_other_weights_and_inputs_gives_the_same_bits(index, device, replays):
    case = PAIRWISE[index]
    if device == "cpu" and index % 5:
        pytest.skip("the interpreter takes every fifth case")
    even = case["width"] == "even"
    sizes = (20, 32, 128, 256 if even else 650) if device == "cuda" else (2, 2, 3, 16 if even else 5)
    (other, other_args, other_call), (module, args, call) = (prepare(case, *sizes, device) for _ in range(2))
    if "packed" in call:  # whose longest sequence sets T
        other_call["packed"] = call["packed"].flip(0)
    run(other, *other_args, **other_call)
    replays.clear()
    assert_same(run(module, *args, **call), directly(run, module, *args, **call))
    stacks = case["layers"] if module.training and module.dropout else 1
    assert len(replays) == (0 if fk.explain(module, args[0]).backend == "triton-stepwise" else 2 * stacks)


def test_a_recording_serves_only_calls_like_its_own(device, one_launch, replays, monkeypatch):
    for threshold in "WORK", "ROWS", "USES":
        monkeypatch.setattr(gemm, f"MIN_PADDED_{threshold}", 1)
    module = build("lstm", 3, 5, device)
    x, (h, c) = inputs_for(module, 2, 2)
    calls = [
        {"x": x, "states": [h, c]},
        {"x": x[:1], "states": [h, c]},
        {"x": x, "states": [h, c], "uses": "y"},
        {"x": x},
        {"x": x, "lengths": [1, 2]},
    ]
    expected = [directly(run, module, **call) for call in calls]
    assert_same([run(module, **call) for call in calls * 2], expected * 2)
    module.weight_ih_l0.requires_grad_(False)
    assert_same(run(module, x), directly(run, module, x))
    assert len(replays) >= 2 * len(calls)


def test_each_misalignment_has_a_recording_of_its_own(replays):
    """If a tensor is 8 bytes off, its second half may be aligned to 16 bytes. If it is 2 bytes off, it is not."""
    memory = torch.arange(16, dtype=torch.float16)
    for start in 0, 4, 1, 8:
        part = memory[start : start + 8]
        assert_same(replay.run(doubled, (), [part]), [2 * part])
        assert len(replays) == (start == 8)


def test_one_tensor_for_both_states_is_not_taken_for_the_rule(device, one_launch, replays):
    module = build("lstm", 3, 16, device)
    x, (h, c) = inputs_for(module, 2, 2)
    with torch.no_grad():
        module(x, (h, h))
        assert_same(flat(module(x, (h, c))), flat(directly(module, x, (h, c))))
    assert replays == ["_forward_pass"]


def test_a_retained_graph_keeps_its_saved_tensors_after_passes_that_overwrote_theirs(device, one_launch, replays):
    module = build("gru", 3, 16, device)
    x = inputs_for(module, 2, 2)[0].requires_grad_()
    (expected,) = torch.autograd.grad(module(x)[0].sum(), x)
    loss = module(x)[0].sum()
    for retain in True, True, False:
        assert_same(torch.autograd.grad(loss, x, retain_graph=retain)[0], expected)
    assert replays.count("_backward_pass") == 2


def test_single_steps_are_replayed_into_new_tensors(device, replays):
    module = build("lstm", 3, 16, device, num_layers=2)
    x, states = inputs_for(module, 3, 2)

    def decode():
        results = [(None, as_state(states))]
        for one in x.split(1):
            results.append(module(one.clone(), results[-1][1]))
        return results[1:]

    with torch.inference_mode():
        assert_same(decode(), directly(decode))
    assert replays == ["_step"] * 2


def test_a_dispatch_mode_sees_a_pass_as_one_operator(device, replays):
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
    assert torch.ops.fastrnn_kernels.forward.default in seen and torch.ops.aten.new_empty.default not in seen


def test_a_pass_is_recorded_once_it_recurs_and_frees_its_tensors_as_early(uninterpreted):
    runs, alive = [], []

    def chain(tensors):
        runs.append(None)
        twice = tensors.pop() * 2
        recorder.call(lambda tensor: watched.append(weakref.ref(tensor)), twice)
        first, second = (twice + 1).chunk(2)
        del twice
        recorder.call(lambda _: alive.append([tensor() is not None for tensor in watched]), first)
        return [second, None]

    for start in range(replay.RECORDED_RUN + 2):
        given = [torch.empty(0), torch.arange(start, start + 2)]
        watched = [weakref.ref(given[1])]
        assert replay.run(chain, (), given) == [2 * start + 3, None]
    assert len(runs) == replay.RECORDED_RUN and alive == [[False, False]] * (replay.RECORDED_RUN + 2)
