"""Turns a cell that is written in plain PyTorch into Triton code for its step and for that step's gradient."""
