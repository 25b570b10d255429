"""A user's plugin, with one creator of each kind. DELAY_MS makes `mine` slower."""

import os
import time

import torch

import fastrnn_bench as fb
from fastrnn_bench.factory import ModelDef, flatten_list, lstm_backward_setup, lstm_inputs, simple_backward


@fb.register("mine", group="lstm", computes="lstm")
def mine(problem: fb.Problem) -> fb.ModelDef:
    """nn.LSTM, after a delay."""
    if problem.bidirectional:
        raise NotImplementedError("has one direction")
    sizes = problem.input_size, problem.hidden_size, problem.layers
    lstm = torch.nn.LSTM(*sizes, device=problem.device, dtype=problem.dtype)
    lstm.load_state_dict(problem.weights)
    delay = float(os.environ.get("DELAY_MS", 0)) / 1000

    def forward(x, state):
        time.sleep(delay)
        return lstm(x, state)

    return fb.ModelDef(
        inputs=problem.inputs,
        params=lstm.parameters(),
        forward=forward,
        backward_setup=lambda result: (result[0], problem.grad_output),
        backward=torch.autograd.backward,
    )


@fb.register("my_fastrnns", group="lstm")
def my_fastrnns(**kwargs):
    """A creator written for fastrnns."""
    x, state, weights, module = lstm_inputs(return_module=True, **kwargs)
    return ModelDef([x, state], flatten_list(weights), module, lstm_backward_setup, simple_backward)
