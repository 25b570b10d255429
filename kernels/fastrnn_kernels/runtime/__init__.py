"""Calls from the host into CUDA: prepared passes, and their cuBLAS calls and kernel launches."""
