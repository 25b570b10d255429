"""A state reaches the cell, and comes back, in the caller's container."""

import collections
import dataclasses

import pytest
import torch
from torch.utils import _pytree as pytree

import fastrnn_kernels as fk
from fastrnn_kernels.compiler.frontend import trees

Named = collections.namedtuple("Named", ["h", "c"])


class Dotted(dict):
    def __getattr__(self, name):
        if name not in self:
            raise AttributeError(name)
        return self[name]


class Mirrored(dict):
    def __init__(self, **items):
        super().__init__(**items)
        self.__dict__ = self


class Leaky(dict):
    def __init__(self, h, c, leak=0.25):
        super().__init__(h=h, c=c)
        self.leak = leak


class Pair(tuple):
    def total(self):
        return self[0] + self[1]


class Stack(list):
    def total(self):
        return self[0] + self[1]


@dataclasses.dataclass
class Registered:
    h: torch.Tensor
    c: torch.Tensor


pytree.register_dataclass(Registered)

# How each is made from h and c, and a way to read it that a plain container lacks.
CONTAINERS = {
    "dict": (lambda h, c: {"h": h, "c": c}, lambda state: state["c"]),
    "OrderedDict": (lambda h, c: collections.OrderedDict(h=h, c=c), lambda state: state.popitem(last=False)[1]),
    "defaultdict": (lambda h, c: collections.defaultdict(float, h=h, c=c), lambda state: state["c"] + state["z"]),
    "deque": (lambda h, c: collections.deque([h, c]), lambda state: state.popleft()),
    "namedtuple": (Named, lambda state: state.c),
    "dotted dict": (lambda h, c: Dotted(h=h, c=c), lambda state: state.c),
    "mirrored dict": (lambda h, c: Mirrored(h=h, c=c), lambda state: state.c),
    "dict with an attribute": (Leaky, lambda state: state.leak * state["c"]),
    "tuple": (lambda h, c: Pair((h, c)), lambda state: state.total()),
    "list": (lambda h, c: Stack((h, c)), lambda state: state.total()),
    "dataclass": (Registered, lambda state: state.c),
}


@pytest.mark.parametrize("name", CONTAINERS)
def test_a_state_keeps_its_container(name):
    make, read = CONTAINERS[name]

    def cell(x, state):
        h = (read(state) + x).tanh()
        return make(h, 2 * h)

    xs, first = torch.randn(3, 2, 4), torch.randn(2, 2, 4)
    expected = make(*first)
    for x in xs:
        expected = cell(x, expected)
    for engine in "triton", "torch":
        _, last = fk.scan(cell, xs, make(*first), engine=engine)
        assert type(last) is type(expected)
        torch.testing.assert_close(trees.leaves(last), trees.leaves(expected))


def test_only_the_tensors_of_a_state_may_change():
    def cell(x, state):
        return Leaky(state["h"] + x, state["c"], state.leak / 2)

    with pytest.raises(TypeError, match="may change only a state's tensors"):
        fk.scan(cell, torch.randn(3, 2, 4), Leaky(*torch.randn(2, 2, 4)), engine="torch")
