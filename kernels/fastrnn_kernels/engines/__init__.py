"""The engines. Each is one way to compute the recurrent matmul inside the shared loops over time."""
