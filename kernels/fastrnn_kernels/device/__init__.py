"""The Triton code that all engines share. It runs on the GPU."""
