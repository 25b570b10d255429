"""Weights from Haste, DI-engine and fastrnns give what those projects' equations give, written out here anew."""

import pytest
import torch

import fastrnn_kernels as fk
from tests.kernels.helpers import MODULES, flat

T, B, I, H = 4, 3, 5, 6


def N(v):
    centred = v - v.mean(-1, keepdim=True)
    return centred / (centred.square().mean(-1, keepdim=True) + 1e-5).sqrt()


def haste(w, x, h, c):
    p, gates = x @ w["kernel"], len(w["bias"]) // H
    q = h * w["recurrent_scale"] if gates == 1 else h @ w["recurrent_kernel"]
    if "gamma" in w:
        p, q = w["gamma"][0] * N(p), q if gates == 1 else w["gamma"][1] * N(q)
    if gates == 1:
        return (p + q + w["bias"]).tanh(), c
    if gates == 3:
        (pz, pr, pn), (qz, qr, qn) = (p + w["bias"]).chunk(3, -1), (q + w["recurrent_bias"]).chunk(3, -1)
        z = (pz + qz).sigmoid()
        return z * h + (1 - z) * (pn + (pr + qr).sigmoid() * qn).tanh(), c
    i, g, f, o = (p + q + w["bias"]).chunk(4, -1)
    c = f.sigmoid() * c + i.sigmoid() * g.tanh()
    return o.sigmoid() * (w["gamma_h"] * N(c) + w["beta_h"] if "gamma" in w else c).tanh(), c


def di_engine(w, x, h, c, layer):
    if "ln_gamma" in w:
        wx, wh = w["wx"].split([I * 4 * H, H * 4 * H])[layer].view(-1, 4 * H), w["wh"].view(2, H, 4 * H)[layer]
        (gx, gh), (bx, bh) = w["ln_gamma"][layer].chunk(2), w["ln_beta"][layer].chunk(2)
    else:
        wx, wh = w[f"wx.{layer}"], w[f"wh.{layer}"]
        gx, gh, bx, bh = (w[f"norm.{2 * layer + k}.{kind}"] for kind in ("weight", "bias") for k in (0, 1))
    i, f, o, g = (gx * N(x @ wx) + bx + gh * N(h @ wh) + bh + w["bias"].view(2, -1)[layer]).chunk(4, -1)
    c = f.sigmoid() * c + i.sigmoid() * g.tanh()
    return o.sigmoid() * c.tanh(), c


def fastrnns(w, x, h, c, layer):
    def norm(kind, v):
        return N(v) * w[f"{cell}.layernorm_{kind}.weight"] + w[f"{cell}.layernorm_{kind}.bias"]

    cell = f"layers.{layer}.cell"
    i, f, g, o = (norm("i", x @ w[f"{cell}.weight_ih"].T) + norm("h", h @ w[f"{cell}.weight_hh"].T)).chunk(4, -1)
    c = norm("c", f.sigmoid() * c + i.sigmoid() * g.tanh())
    return o.sigmoid() * c.tanh(), c


def unrolled(step, weights, x, layers, zoneout):
    for layer in range(layers):
        h, c, ys = x.new_zeros(B, H), x.new_zeros(B, H), []
        for row in x:
            new, c = step(weights, row, h, c, layer)
            h = zoneout * h + (1 - zoneout) * new
            ys.append(h)
        x = torch.stack(ys)
    return x, c


HASTE = ["lstm", "gru", "indrnn", "ln_lstm_output", "ln_gru", "ln_indrnn"]


@pytest.mark.parametrize(
    ("layout", "name", "layers", "step"),
    [
        *(("haste", name, 1, lambda *args: haste(*args[:-1])) for name in HASTE),
        ("di-engine", "ln_lstm_bare", 2, di_engine),
        ("di-engine-fused", "ln_lstm_bare", 2, di_engine),
        ("fastrnns", "ln_lstm", 2, fastrnns),
    ],
)
def test_loaded_and_exported_weights_give_the_other_project_s_outputs(layout, name, layers, step):
    module = MODULES[name](I, H, layers, zoneout=0.2, dtype=torch.float64).eval()
    theirs = {key: torch.randn_like(tensor) for key, tensor in fk.export_weights(module, layout).items()}
    fk.load_weights(module, theirs, layout)
    x = torch.randn(T, B, I, dtype=torch.float64)
    ours = flat(module(x))
    for weights in theirs, fk.export_weights(module, layout):
        y, c = unrolled(step, weights, x, layers, 0.2)
        torch.testing.assert_close(ours["y"], y)
        if "c" in ours:
            torch.testing.assert_close(ours["c"][-1], c)


def test_the_scratch_buffers_of_a_fused_di_engine_checkpoint_are_ignored():
    source, target = (fk.LayerNormLSTM(I, H, cell_norm=None) for _ in range(2))
    weights = fk.export_weights(source, "di-engine-fused")
    scratch = "xbuf hbuf ifog hn cn ym ln_in ln_mean ln_rstd dropout_mask dgate dx dwx dwh dbias d_ln_gamma d_ln_beta"
    fk.load_weights(target, weights | dict.fromkeys(scratch.split(), torch.zeros(2)), "di-engine-fused")
    torch.testing.assert_close(fk.export_weights(target, "di-engine-fused"), weights)
    with pytest.raises(ValueError, match=r"unexpected \['other'\]"):
        fk.load_weights(target, weights | {"other": torch.zeros(2)}, "di-engine-fused")


def test_fastrnns_names_for_two_directions():
    module = fk.LayerNormLSTM(I, H, 2, bidirectional=True)
    exported = fk.export_weights(module, "fastrnns")
    assert torch.equal(exported["layers.1.directions.1.cell.weight_ih"], module.weight_ih_l1_reverse)


@pytest.mark.parametrize(
    ("module", "layout", "cause"),
    [
        (fk.LayerNormLSTM(I, H), "haste", 'cell_norm="output"'),
        (fk.LSTM(I, H, 2), "haste", "one layer"),
        (fk.LayerNormGRU(I, H, eps=0.1), "haste", "eps"),
        (fk.RNN(I, H), "haste", "IndRNN"),
        (fk.LSTM(I, H), "di-engine", "LayerNormLSTM"),
        (fk.LayerNormGRU(I, H), "fastrnns", "carried"),
        (fk.GRU(I, H, bias=False), "haste", "bias=True"),
        (fk.GRU(I, H), "keras", "layout must be"),
    ],
)
def test_a_module_that_computes_something_else_is_refused(module, layout, cause):
    with pytest.raises(ValueError, match=cause):
        fk.export_weights(module, layout)


def test_weights_that_do_not_fit_are_named_and_change_nothing():
    module = fk.GRU(I, H)
    before = fk.export_weights(module, "haste")
    with pytest.raises(ValueError, match=r"missing \['recurrent_bias'\]"):
        fk.load_weights(module, fk.export_weights(fk.LSTM(I, H), "haste"), "haste")
    with pytest.raises(ValueError, match=r"kernel has shape \[6, 18\]"):
        fk.load_weights(module, fk.export_weights(fk.GRU(I + 1, H), "haste"), "haste")
    torch.testing.assert_close(fk.export_weights(module, "haste"), before)
