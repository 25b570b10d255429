"""cuDNN's RNN calls on the CPU in fp32, computed by torch's modules. Its weight layout has gaps and its own order."""

import ctypes
from types import SimpleNamespace

import torch
from torch import nn

NOT_SUPPORTED = 3000
GAP = 3


def tensor_at(pointer, *shape):
    size = torch.Size(shape).numel()
    return torch.frombuffer((ctypes.c_float * size).from_address(pointer.value), dtype=torch.float32).view(shape)


class StubCudnn:
    """The `faulty` algorithms are 1% off. `longest` has the most steps that each has run."""

    def __init__(self, supported, faulty):
        self.faulty, self.objects, self.longest = faulty, [None], dict.fromkeys(supported, 0)

    def __getattr__(self, name):
        return self.create if name.startswith("cudnnCreate") else lambda *args: 0

    def create(self, reference):
        reference._obj.value = len(self.objects)
        self.objects.append(SimpleNamespace())

    def cudnnSetRNNDescriptor_v8(self, rnn, algorithm, cell, bias, both, mode, kind, precision, math, I, H, P, L, *_):
        if algorithm not in self.longest:
            return NOT_SUPPORTED
        rnn = self.objects[rnn.value]
        options = [{"nonlinearity": "relu"}, {}, {"proj_size": P % H}, {}][cell]
        rnn.module = [nn.RNN, nn.RNN, nn.LSTM, nn.GRU][cell](I, H, L, bidirectional=bool(both), **options)
        rnn.algorithm, rnn.offsets, rnn.size, rnn.H = algorithm, {}, 0, H
        for name, weight in reversed(list(rnn.module.named_parameters())):
            rnn.offsets[name], rnn.size = rnn.size + GAP, rnn.size + GAP + weight.numel()
        return 0

    def cudnnSetRNNDataDescriptor(self, descriptor, kind, layout, T, B, width, lengths, fill):
        self.objects[descriptor.value].shape = T, B, width

    def cudnnSetTensorNdDescriptor(self, descriptor, kind, rank, shape, strides):
        self.objects[descriptor.value].shape = tuple(shape)

    def cudnnGetRNNWeightSpaceSize(self, handle, rnn, size):
        size._obj.value = 4 * self.objects[rnn.value].size

    def cudnnGetRNNWeightParams(self, handle, rnn, layer, size, weights, matrix, _, matrix_address, __, bias_address):
        rnn = self.objects[rnn.value]
        names = rnn.module._all_weights[layer]  # weight_ih, weight_hh, bias_ih, bias_hh and perhaps weight_hr
        source, gate = divmod(matrix, len(rnn.module.weight_ih_l0) // rnn.H)
        own = names[4:] if source == 2 else names[source:4:2]
        for name, address in zip(own, (matrix_address, bias_address), strict=False):
            within = gate * rnn.H * getattr(rnn.module, name)[0].numel()
            address._obj.value = weights.value + 4 * (rnn.offsets[name] + within)

    def cudnnRNNForward(self, handle, rnn, training, lengths, xd, x, yd, y, hd, hx, hy, cd, cx, cy, size, weights, *_):
        rnn = self.objects[rnn.value]
        flat = tensor_at(weights, rnn.size)
        for name, weight in rnn.module.named_parameters():
            weight.data = flat[rnn.offsets[name] :][: weight.numel()].view_as(weight).clone()
        rnn.inputs = [t.clone().requires_grad_() for t in self.tensors((xd, x), (hd, hx), (cd, cx))]
        x, *state = rnn.inputs
        with torch.enable_grad():
            output, final = rnn.module(x, tuple(state) if cx else state[0])
        rnn.results = [output, *(final if cx else [final])]
        for target, result in zip(self.tensors((yd, y), (hd, hy), (cd, cy)), rnn.results, strict=True):
            target.copy_(result.detach() * (1.01 if rnn.algorithm in self.faulty else 1))
        self.longest[rnn.algorithm] = max(self.longest[rnn.algorithm], len(x))

    def cudnnRNNBackwardData_v8(self, handle, rnn, lengths, yd, y, dy, xd, dx, hd, hx, dhy, dhx, cd, cx, dcy, dcx, *_):
        rnn = self.objects[rnn.value]
        rnn.module.zero_grad()
        pairs = zip(rnn.results, (dy, dhy, dcy), strict=False)
        with torch.enable_grad():
            sum((result * tensor_at(grad, *result.shape)).sum() for result, grad in pairs if grad).backward()
        for target, leaf in zip(self.tensors((xd, dx), (hd, dhx), (cd, dcx)), rnn.inputs, strict=True):
            target.copy_(leaf.grad)

    def cudnnRNNBackwardWeights_v8(self, handle, rnn, mode, lengths, xd, x, hd, hx, yd, y, size, dweights, *_):
        rnn = self.objects[rnn.value]
        for name, weight in rnn.module.named_parameters():
            tensor_at(dweights, rnn.size)[rnn.offsets[name] :][: weight.numel()] += weight.grad.flatten()

    def tensors(self, *pairs):
        return [tensor_at(pointer, *self.objects[descriptor.value].shape) for descriptor, pointer in pairs if pointer]
