"""Three published architectures with random weights, for `bench model`. They need transformers or torchaudio.

bench model scripts/examples/real_models.py:encodec
"""

from typing import Any

import torch
from torch import nn

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SECONDS = 5 if DEVICE == "cuda" else 0.1  # of audio in each example


class Autoencoder(nn.Module):
    """EnCodec's encoder and decoder. The quantiser between them is left out, because it passes no gradient."""

    def __init__(self, codec: Any) -> None:
        super().__init__()
        self.encoder, self.decoder = codec.encoder, codec.decoder

    def forward(self, audio: torch.Tensor) -> torch.Tensor:
        return self.decoder(self.encoder(audio))


def encodec() -> tuple[nn.Module, tuple[Any, ...]]:
    """The 24 kHz audio codec, which has a two-layer LSTM in its encoder and another in its decoder."""
    from transformers import EncodecConfig, EncodecModel

    model = Autoencoder(EncodecModel(EncodecConfig()))
    return model.to(DEVICE), (torch.randn(4, 1, int(24_000 * SECONDS), device=DEVICE),)


def hdemucs() -> tuple[nn.Module, tuple[Any, ...]]:
    """A separator of music into its sources, with bidirectional LSTMs in its innermost layers."""
    from torchaudio.models import hdemucs_high

    model = hdemucs_high(sources=["drums", "bass", "other", "vocals"])
    return model.to(DEVICE), (torch.randn(2, 2, int(44_100 * SECONDS), device=DEVICE),)


def wavernn() -> tuple[nn.Module, tuple[Any, ...]]:
    """A vocoder with two GRUs that take a step for each audio sample."""
    from torchaudio.models import WaveRNN

    model, frames, batch = WaveRNN(upsample_scales=[5, 5, 8], n_classes=256, hop_length=200), 5, 32
    if DEVICE == "cpu":
        frames, batch = 1, 2
    waveform, spectrogram = torch.randn(batch, 1, 200 * frames), torch.randn(batch, 1, 128, frames + 4)
    return model.to(DEVICE), (waveform.to(DEVICE), spectrogram.to(DEVICE))
