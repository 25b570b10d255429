"""Fused recurrent layers for PyTorch, written in Triton: drop-ins for nn.LSTM, nn.GRU and nn.RNN, and more cells."""

from .nn.convert import convert, revert
from .nn.modules import GRU, LSTM, RNN, IndRNN, LayerNormGRU, LayerNormIndRNN, LayerNormLSTM
from .nn.recurrent import explain
from .nn.route import record_routes
from .nn.scan import Scan, scan
from .nn.weight_layouts import export_weights, load_weights

__version__ = "0.1.0"

__all__ = [
    "GRU",
    "LSTM",
    "RNN",
    "IndRNN",
    "LayerNormGRU",
    "LayerNormIndRNN",
    "LayerNormLSTM",
    "Scan",
    "convert",
    "explain",
    "export_weights",
    "load_weights",
    "record_routes",
    "revert",
    "scan",
]
