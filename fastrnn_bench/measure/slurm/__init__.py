"""Runs a plan as Slurm jobs, one for each case."""
