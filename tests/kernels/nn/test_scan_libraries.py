"""Other libraries' networks, unmodified, against their own loops. Most keep their state in attributes."""

import copy

import pytest
import snntorch as snn
import torch
from ncps import wirings
from ncps.torch import LTC
from snntorch import utils
from spikingjelly.activation_based import functional, layer, neuron, surrogate
from torch import nn

import fastrnn_kernels as fk
from tests.kernels.scan_helpers import assert_leaves_what_the_loop_does, python_loop

pytestmark = pytest.mark.filterwarnings("error:fastrnn_kernels runs")
T, B = 5, 2
HIDDEN = {"init_hidden": True, "threshold": 0.3}

SNNTORCH = {
    "dense": lambda: [
        nn.Linear(6, 8),
        snn.Leaky(0.9, **HIDDEN),
        nn.Linear(8, 4),
        snn.Leaky(0.8, output=True, **HIDDEN),
    ],
    "convolutional": lambda: [
        nn.Unflatten(1, (1, 2, 3)),
        nn.Conv2d(1, 3, 3, padding=1),
        nn.MaxPool2d((2, 1)),
        snn.Leaky(0.9, learn_beta=True, **HIDDEN),
        nn.Flatten(),
        nn.Linear(9, 4),
        snn.Leaky(0.8, reset_mechanism="zero", **HIDDEN),
    ],
    "synaptic": lambda: [snn.Leaky(0.9, **HIDDEN), nn.Linear(6, 4), snn.Synaptic(0.7, 0.8, **HIDDEN)],
    "recurrent": lambda: [nn.Linear(6, 4), snn.RLeaky(0.9, linear_features=4, **HIDDEN)],
    "alpha": lambda: [nn.Linear(6, 4), snn.Alpha(0.9, 0.8, **HIDDEN)],
    "lapicque": lambda: [nn.Linear(6, 4), snn.Lapicque(0.5, **HIDDEN)],
}
SPIKINGJELLY = {
    "dense": lambda: [
        layer.Linear(6, 8),
        neuron.LIFNode(v_threshold=0.3),
        layer.Linear(8, 4),
        neuron.IFNode(0.3, None, surrogate.ATan(), detach_reset=True),
    ],
    "convolutional": lambda: [
        nn.Unflatten(1, (1, 2, 3)),
        layer.Conv2d(1, 3, 3, padding=1),
        neuron.IFNode(0.3),
        layer.MaxPool2d((2, 1)),
        layer.Flatten(),
        layer.Linear(9, 4),
        neuron.LIFNode(v_threshold=0.1),
    ],
    "parametric": lambda: [layer.Linear(6, 4), neuron.ParametricLIFNode(v_threshold=0.3)],
}


def cases(networks):
    return [pytest.param(name, marks=[pytest.mark.slow] * (n > 0)) for n, name in enumerate(networks)]


def twins(build, device):
    """These libraries make their spikes in fp32, and snnTorch does not reset a copy of a neuron."""
    nets = build().to(device), build().to(device)
    nets[1].load_state_dict(nets[0].state_dict())
    return nets


@pytest.mark.parametrize("name", cases(SNNTORCH))
def test_snntorch(name, fused):
    nets = twins(lambda: nn.Sequential(*SNNTORCH[name]()), fused["device"])
    assert_leaves_what_the_loop_does(*nets, torch.randn(T, B, 6, device=fused["device"]), utils.reset)


@pytest.mark.parametrize("name", cases(SPIKINGJELLY))
def test_spikingjelly(name, fused):
    nets = twins(lambda: nn.Sequential(*SPIKINGJELLY[name]()), fused["device"])
    assert_leaves_what_the_loop_does(*nets, torch.randn(T, B, 6, device=fused["device"]), functional.reset_net)


class PassesItsState(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.lif = nn.Linear(6, 4), snn.Leaky(0.9, threshold=0.3)

    def forward(self, x, mem):
        return self.lif(self.linear(x), mem)


def test_snntorch_without_init_hidden(fused):
    ours, theirs = twins(PassesItsState, fused["device"])
    xs = torch.randn(T, B, 6, device=fused["device"])
    for first in (lambda net: net.lif.init_leaky(),) * 2 + (lambda net: xs.new_ones(B, 4),):
        results = []
        for net, scan in (ours, fk.Scan(ours, engine="triton")), (theirs, lambda *given: python_loop(theirs, *given)):
            spikes, mem = scan(xs, first(net))
            assert net.lif.mem is mem
            gradient = torch.autograd.grad(spikes.sum() + mem.sum(), net.linear.weight)
            results.append((spikes, mem, net.lif.reset, gradient))
        torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


@pytest.mark.slow
def test_truncated_backpropagation_detaches_the_attributes_in_place(fused):
    def build():
        return nn.Sequential(nn.Linear(6, 4), snn.Leaky(0.9, **HIDDEN), nn.Linear(4, 4), neuron.IFNode(0.3))

    nets, xs = twins(build, fused["device"]), torch.randn(3, T, B, 6, device=fused["device"])
    for net, scan in zip(nets, (fk.scan, python_loop), strict=True):
        for chunk in xs:
            scan(net, chunk)[0].sum().backward()
            snn.Leaky.detach_hidden()
            functional.detach_net(net)
    torch.testing.assert_close(*([x.grad for x in net.parameters()] for net in nets), rtol=1e-4, atol=1e-4)


@pytest.mark.slow
def test_the_ltc_of_ncps(fused):
    theirs = LTC(3, wirings.FullyConnected(8, 2), batch_first=False, ode_unfolds=2).to(**fused)
    ours, xs, h = copy.deepcopy(theirs), torch.randn(T, B, 3, **fused), torch.randn(B, 8, **fused)
    results = []
    for net, (ys, last) in (ours, fk.scan(ours.rnn_cell, xs, h)), (theirs, theirs(xs, h)):
        trained = [parameter for parameter in net.parameters() if parameter.requires_grad]
        results.append((ys, last, torch.autograd.grad(ys.square().sum() + last.sum(), trained)))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)
