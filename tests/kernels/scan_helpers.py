"""Runs a cell through `fk.scan` forward and backward, and holds the results against its loop in fp64."""

import copy
import random
from contextlib import contextmanager
from functools import partial
from unittest import mock

import torch

import fastrnn_kernels as fk
from fastrnn_kernels.compiler import interpreter, ir
from fastrnn_kernels.compiler.frontend import trees
from fastrnn_kernels.executor import compiling, function, operators
from fastrnn_kernels.nn import route, scan_capture
from fastrnn_kernels.planning import planner
from tests.kernels.helpers import EPSILONS, assert_close, error


@contextmanager
def interpreted_ir():
    """The IR's interpreter takes the kernels' place, on any device and in any dtype. Yields the steps that it ran."""
    ran, run_steps = [], interpreter.run_steps

    def checked(step, inputs, params, weights, states, **options):
        assert_keeps_the_rules(step, inputs, params, weights, states, options["T"])
        return run_steps(step, inputs, params, weights, states, **options)

    def forward(chain, plan, T, operands, save):
        ran.extend(recurrence.step for recurrence in chain.recurrences)
        return [result.clone() for result in interpreter.run_chain(chain, T, operands)]

    with (
        mock.patch.object(interpreter, "run_steps", checked),
        mock.patch.object(operators, "forward", forward),
        mock.patch.object(compiling, "compile_ahead", lambda *_: None),
        mock.patch.object(function, "_needs_loop", lambda d_results: True),
        mock.patch.object(route, "obstacle", lambda *_: ""),
        mock.patch.object(planner, "gpu_for", lambda device: None),
        mock.patch.object(scan_capture, "_fusions", {}),
    ):
        yield ran


def assert_keeps_the_rules(step, inputs, params, weights, states, T):
    """The rules that the kernels rely on, and that the interpreter's broadcasting would forgive."""
    B = len(states[0])
    assert [x.shape for x in inputs] == [(T, B, x.blocks * x.width or 1) for x in step.inputs]
    assert [p.shape for p in params] == [(*[B] * p.batched, p.blocks * p.width or 1) for p in step.params]
    assert [w.shape for w in weights] == [(w.gates * w.width, w.operand_width // w.heads) for w in step.weights]
    assert [state.shape for state in states] == [(B, node.width) for node in step.new_states]
    for tensor, spec in zip([*inputs, *params], [*step.inputs, *step.params], strict=True):
        assert tensor.dtype == torch.bool if spec.is_bool else tensor.is_floating_point()
    assert all(param.width or param.batched for param in step.params)
    assert all(1 <= weight.gates <= 8 for weight in step.weights)
    assert all(node.width and not node.is_bool for node in [*step.new_states, *step.outputs])
    nodes = nodes_of(step)
    assert sorted(node.attr for node in nodes if node.op == "matmul") == list(range(len(weights)))
    (heads,) = {weight.heads for weight in step.weights} or {1}
    for node in nodes:
        assert node.width % heads == 0
        if node.op in ir.POINTWISE:
            assert node.width == ir.pointwise(node.op, *node.args).width
            numbers = node.args[1:] if node.op == "where" else node.args
            assert all(arg.is_bool == node.op.startswith(("logical", "to_float")) for arg in numbers), node.op
        elif node.op in ("matmul", "moments", "row_sum", "custom"):
            assert all(arg.width and not arg.is_bool for arg in node.args), node.op
        elif node.op == "broadcast":
            assert node.args[0].width == 0


def nodes_of(step):
    nodes = ir.topological_order([*step.new_states, *step.outputs])
    gradients = [x for node in nodes if node.op == "custom" for x in node.attr.gradients if x is not None]
    return nodes + ir.topological_order(gradients, nodes)


def build_case(case, T=3, B=2, I=5, H=12, device="cpu", dtype=torch.float64):
    """The cell, its input and its state. No parameter stays at zero or one, where it would hide a mistake.

    Some cells draw their recurrent weights from N(0, 1). They are then chaotic, and their own loop in fp32 is as much
    as 3% off after 12 steps, so those weights are scaled down.
    """
    cell = case.build(I, H)
    with torch.no_grad():
        for parameter in cell.parameters():
            if parameter.numel() >= H > 1 and parameter.std() > 0.8:
                parameter /= H**0.5 if parameter.dim() > 1 else 4
            parameter += 0.2 * torch.randn_like(parameter) / (H**0.5 if parameter.dim() > 1 else 1)
    return cell.to(device, dtype), *draw_arguments(case, T, B, I, H, device, dtype)


def draw_arguments(case, T, B, I, H, device, dtype):
    xs = case.input(lambda *shape: torch.randn(T, B, *shape), I, H)
    state = case.state(lambda *shape: torch.randn(B, *shape) / 2, I, H)
    return converted((xs, state), device, dtype)


def converted(tree, device, dtype):
    return trees.map_leaves(lambda x: x.to(device, dtype if x.is_floating_point() else None), tree)


def run_scan(cell, xs, state, engine="triton", scan=fk.scan, captured=(), **options):
    """The outputs, the last states, and every gradient of a seeded random loss on both, by name."""
    results, leaves = _call(cell, xs, state, engine, scan, captured, options)
    used, incoming = _loss_terms(results, lambda name: True)
    gradients = torch.autograd.grad(used, [*leaves.values()], incoming, materialize_grads=True)
    return {name: x.detach() for name, x in (results | dict(zip(leaves, gradients, strict=True))).items()}


def train(cell, xs, state, engine="triton", scan=fk.scan, captured=(), seed=0, **options):
    """What training sees, by name: the results, the gradients of a loss that leaves random results out, and those
    gradients after a loss on all results has been accumulated. A name is missing where a gradient is None, and says
    whether a result requires one. No two gradients may share memory.
    """
    results, leaves = _call(cell, xs, state, engine, scan, captured, options)
    seen = {name + " (constant)" * (not x.requires_grad): x.detach() for name, x in results.items()}
    trained = [name for name, x in results.items() if x.requires_grad]
    rng = random.Random(f"{seed} {[tuple(leaf.shape) for leaf in leaves.values()]}")
    chosen = rng.sample(trained, rng.randint(1, max(1, len(trained) - 1)))
    for is_used, label in (chosen.__contains__, f"of {sorted(chosen)}"), (trained.__contains__, "accumulated"):
        torch.autograd.backward(*_loss_terms(results, is_used), retain_graph=label != "accumulated")
        gradients = {name: leaf.grad for name, leaf in leaves.items() if leaf.grad is not None}
        storages = [gradient.untyped_storage().data_ptr() for gradient in gradients.values()]
        assert engine == "torch" or len(set(storages)) == len(storages), dict(zip(gradients, storages, strict=True))
        seen |= {f"{name} {label}": gradient.clone() for name, gradient in gradients.items()}
    for leaf in leaves.values():
        leaf.grad = None
    return seen


def _call(cell, xs, state, engine, scan, captured, options):
    """The results, and the leaves that require a gradient."""
    xs, state = trees.map_leaves(
        lambda x: x.detach().requires_grad_(x.is_floating_point() or x.is_complex()), (xs, state)
    )
    ys, last = scan(cell, xs, state, engine=engine, **options)
    leaves = _named("x", xs) | _named("state", state) | _named("captured", captured)
    leaves |= dict(cell.named_parameters()) if isinstance(cell, torch.nn.Module) else {}
    return _named("y", ys) | _named("last", last), {f"d_{name}": x for name, x in leaves.items() if x.requires_grad}


def _loss_terms(results, is_used):
    """The used results, and seeded gradients for them that are exact in every dtype."""
    generator = torch.Generator().manual_seed(1)
    incoming = {name: torch.randn(x.shape, generator=generator).bfloat16().to(x) for name, x in results.items()}
    names = [name for name, x in results.items() if x.requires_grad and is_used(name)]
    return [results[name] for name in names], [incoming[name] for name in names]


def _named(prefix, tree):
    return {f"{prefix}{position}": leaf for position, leaf in enumerate(trees.leaves(tree))}


def run_exact(cell, xs, state, run=run_scan, **options):
    """The loop in fp64."""
    cell = copy.deepcopy(cell).double() if isinstance(cell, torch.nn.Module) else cell
    return run(cell, *converted((xs, state), None, torch.float64), engine="torch", **options)


def assert_is_the_loop(cell, xs, state, scan=fk.scan, tolerance=1e-11, **options):
    """Within rounding of the loop in fp64, at sizes too small for a ratio of errors to be steady.

    Any other `scan` is a compiled one. torch.compile itself gives zeros to the results of a graph that are left out.
    """
    tolerance = tolerance if trees.leaves(state)[0].dtype == torch.float64 else 3e-5
    run = train if scan is fk.scan else run_scan
    assert_close(run(cell, xs, state, scan=scan, **options), run_exact(cell, xs, state, run, **options), tolerance)


def assert_as_accurate_as_the_loop(cell, calls, precision, scan=fk.scan):
    """Within twice the loop's error against fp64, and one rounding. Each call is (xs, state, options).

    The errors are taken over all calls together, since that of a single number, such as a scalar's gradient, is luck.
    """

    def pooled(run, **fixed):
        results = [run(cell, xs, state, **options, **fixed) for xs, state, options in calls]
        return {name: torch.stack([result[name] for result in results]) for name in results[0]}

    ours, loop, exact = (
        pooled(train, scan=scan),
        pooled(train, scan=scan, engine="torch"),
        pooled(partial(run_exact, run=train)),
    )
    assert ours.keys() == loop.keys() == exact.keys()
    faults = []
    for name, truth in exact.items():
        assert (ours[name].dtype, ours[name].shape) == (loop[name].dtype, truth.shape), name
        if not error(ours[name], truth) <= 2 * error(loop[name], truth) + EPSILONS[precision]:
            faults.append(f"{name}: off by {error(ours[name], truth):.1e}, the loop by {error(loop[name], truth):.1e}")
    assert not faults, "; ".join(faults)


def under_autocast(dtype):
    def scan(cell, xs, state, **options):
        with torch.autocast(trees.leaves(xs)[0].device.type, dtype):
            return fk.scan(cell, xs, state, **options)

    return scan


def ragged(T, B, device):
    """Options of a scan with a full row, an empty one if there are three, and a reset at about every fourth step."""
    lengths = torch.tensor([T, T // 2, 0, *torch.randint(T + 1, (B,)).tolist()][:B], device=device)
    resets = torch.rand(T, B, device=device) < 0.25
    resets[T // 2, 0] = True
    return {"lengths": lengths, "resets": resets}


def python_loop(cell, xs, state=None):
    """As a user writes it, for a cell that returns its output or (output, state)."""
    ys = []
    for x in xs:
        y, state = (cell(x), None) if state is None else cell(x, state)
        ys.append(trees.leaves(y))
    return trees.with_leaves(y, map(torch.stack, zip(*ys, strict=True))), state


def attributes(net):
    """Each tensor and number that the modules hold, apart from their parameters, and whether it requires a gradient."""
    found = {}
    for prefix, module in net.named_modules():
        own = vars(module) | module._buffers | getattr(module, "_memories", {})
        found |= {f"{prefix}.{name}": x for name, x in sorted(own.items()) if isinstance(x, (torch.Tensor, int, float))}
    return {name + " (trained)" * getattr(x, "requires_grad", False): x for name, x in found.items()}


def assert_leaves_what_the_loop_does(ours, theirs, xs, reset, engine="triton"):
    """Two equal networks train alike: over two calls of which the second continues the first, and after each reset.

    The loss also reads their attributes. The last round has a smaller batch.
    """
    for batch in xs, xs.flip(0), xs[:, 1:]:
        seen = []
        for net, scan in (ours, partial(fk.scan, engine=engine)), (theirs, python_loop):
            reset(net)
            net.zero_grad()
            results = [scan(net, batch)[0], attributes(net), scan(net, batch[:3])[0], attributes(net)]
            trained = [x for x in trees.leaves(results) if getattr(x, "requires_grad", False)]
            sum((n + x).square().mean() for n, x in enumerate(trained)).backward()
            seen.append((results, len(trained), {name: x.grad for name, x in net.named_parameters()}))
        torch.testing.assert_close(*seen, rtol=1e-4, atol=1e-4)
        assert all(gradient.any() for gradient in seen[0][2].values())
