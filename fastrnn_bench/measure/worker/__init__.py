"""The child process: it builds, launches, times and traces models."""
