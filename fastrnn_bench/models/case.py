"""A case: the sizes and settings at which models are compared with each other."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Case:
    seq_len: int
    batch: int
    input_size: int
    hidden_size: int
    layers: int
    bidirectional: bool
    precision: str
    seed: int
    input_grad: bool = True
    state_grad: bool = False  # whether the initial states get gradients, which only `verify` asks for
    jit: tuple[tuple[str, str | int], ...] = ()  # (name, value) of each TorchScript option that is not the default

    @property
    def variant(self) -> str:
        """The settings that have no column of their own."""
        settings = [*self.jit] if self.input_grad else [*self.jit, ("input_grad", "false")]
        return " ".join(f"{name}={value}" for name, value in settings)
