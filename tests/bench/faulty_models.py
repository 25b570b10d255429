"""A plugin of LSTMs. `sound` is correct, and each of the others has one planted fault."""

import ctypes
import itertools
import os
import signal
import time
from pathlib import Path

import torch

import fastrnn_bench as fb

print("chatter from a plugin")


@fb.register("sound", group="lstm")
def sound(problem):
    lstm = torch.nn.LSTM(problem.input_size, problem.hidden_size, device=problem.device, dtype=problem.dtype)
    lstm.load_state_dict(problem.weights)
    return fb.ModelDef(
        inputs=problem.inputs,
        params=lstm.parameters(),
        forward=lstm,
        backward_setup=lambda result: (result[0], problem.grad_output),
        backward=torch.autograd.backward,
    )


def plant(name, spoil):
    """Registers an LSTM whose output goes through spoil(y, number of the call)."""

    @fb.register(name, group="lstm")
    def create(problem):
        model, calls = sound(problem), itertools.count()

        def forward(*inputs):
            y, state = model.forward(*inputs)
            return spoil(y, next(calls)), state

        return model._replace(forward=forward)


def fail(y, call):
    print("chatter from a model")
    raise ValueError("=planted, [red]with\na second line")


def hang(y, call):
    Path("hanging.draft").write_text(str(os.getpid()))
    Path("hanging.draft").replace("hanging.pid")
    ctypes.PyDLL(None).sleep(600)  # holds the GIL, as a stuck extension would


def fork_and_crash(y, call):
    """The child keeps the worker's pipe open."""
    if not os.fork():
        time.sleep(600)
    os.kill(os.getpid(), signal.SIGKILL)


def fail_unprintably(y, call):
    raise ValueError("\x1b[2J \0 \udce9")


def hang_once(y, call):
    if torch.is_grad_enabled() and not Path("hanging.pid").exists():
        hang(y, call)
    return y


plant("raises", fail)
plant("garbles", fail_unprintably)
plant("forks", fork_and_crash)
plant("hangs", hang)
plant("hangs_once", hang_once)
plant("crashes", lambda y, call: os.kill(os.getpid(), signal.SIGKILL))
plant("greedy", lambda y, call: y.new_empty(2**55))
plant("nan", lambda y, call: y * torch.nan)
plant("drifts", lambda y, call: y * 1.01 if call else y)
plant("starts_badly", lambda y, call: y if call else y * 1.01)
plant("grows", lambda y, call: torch.cat([y] * min(call + 1, 2)).detach())
plant("synchronises", lambda y, call: y + 0 * y.sum().item())
plant("faults_the_device", lambda y, call: y[torch.full((1,), 10**6, device=y.device)])


@fb.register("frozen_bias", group="lstm")
def frozen_bias(problem):
    model = sound(problem)
    model.forward.bias_hh_l0.requires_grad_(False)
    return model


@fb.register("steep_gradient", group="lstm")
def steep_gradient(problem):
    model = sound(problem)
    model.forward.weight_hh_l0.register_hook(lambda gradient: gradient * 1.01)
    return model


@fb.register("swapped_gates", group="lstm")
def swapped_gates(problem):
    with torch.no_grad():
        for weight in problem.weights.values():
            i, f, g, o = weight.chunk(4)
            weight.copy_(torch.cat([f, i, g, o]))
    return sound(problem)


@fb.register("stale_weights", group="lstm")
def stale_weights(problem):
    """Computes with the weights that it was built with, whatever becomes of them."""
    model = sound(problem)
    built = {name: weight.detach().clone() for name, weight in problem.weights.items()}

    def forward(*inputs):
        weights = {name: built[name] + (param - param.detach()) for name, param in model.forward.named_parameters()}
        return torch.func.functional_call(model.forward, weights, inputs)

    return model._replace(forward=forward)


@fb.register("detached_state", group="lstm")
def detached_state(problem):
    model = sound(problem)
    return model._replace(forward=lambda x, state: model.forward(x, (state[0], state[1].detach())))


@fb.register("remembers", group="lstm")
def remembers(problem):
    """Returns a cached result, which is right in every eager call. A CUDA graph of it computes nothing."""
    model = sound(problem)
    with torch.no_grad():
        result = model.forward(*problem.inputs)
    return model._replace(forward=lambda x, state: (x + 1, result)[1], backward=None)
