"""Calls from the host into CUDA: cuBLAS and kernel launches."""
