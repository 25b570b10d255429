"""The models to measure, and the workloads that they compute. This package never times or prints."""
