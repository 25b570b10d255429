"""Checks models against fp64. This code runs in a worker."""
