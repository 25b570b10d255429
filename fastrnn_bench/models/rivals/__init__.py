"""Creators that call other projects' kernels."""
