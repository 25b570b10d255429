"""A case: the sizes and settings at which models are compared with each other."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True, eq=False)
class Sizes:
    """What a case has in common with its problem."""

    seq_len: int
    batch: int
    input_size: int
    hidden_size: int
    layers: int
    bidirectional: bool
    proj_size: int = 0  # as in nn.LSTM: the width that h is projected to, or 0 for no projection
    seed: int = 0  # of the weights and inputs


@dataclass(frozen=True, kw_only=True)
class Case(Sizes):
    precision: str
    input_grad: bool = True
    state_grad: bool = False  # whether the initial states get gradients, which only `verify` asks for
    jit: tuple[tuple[str, str | int], ...] = ()  # (name, value) of each TorchScript option that is not the default

    @property
    def variant(self) -> str:
        """The settings that have no column of their own."""
        settings = [f"proj_size={self.proj_size}"] if self.proj_size else []
        settings += [f"{name}={value}" for name, value in self.jit]
        return " ".join(settings if self.input_grad else [*settings, "input_grad=false"])
