"""`fastrnn_bench.register`, which takes our own kind of creator or fastrnns's."""

import inspect
from collections.abc import Callable

from fastrnn_bench.errors import InputError
from fastrnn_bench.fastrnns.creators import adapted
from fastrnn_bench.models import registry
from fastrnn_bench.models.registry import Creator


def register(name: str, *, group: str, computes: str | None = None) -> Callable[[Creator], Creator]:
    """Adds the decorated creator, which returns a `ModelDef`, to a group of models.

    A creator that takes `problem: Problem` is checked against the workload that `computes` names; by default, the
    group's first. Any other creator is taken to be written for fastrnns: it gets fastrnns's keywords, and its
    results only have to be finite. So do those in a group of a new name, unless `computes` is given. The first model
    of such a group is its baseline.
    """
    registry.check_name(name, "model")
    if not isinstance(computes, str | None):
        raise InputError(f"computes must be the name of a workload, such as 'lstm', not a {type(computes).__name__}")
    workload = registry.find_workload(name, group, computes).name

    def add(create: Creator) -> Creator:
        checked = "problem" in inspect.signature(create).parameters
        registry.add_users_model(name, group, workload, create if checked else adapted(name, create), checked)
        return create

    return add
