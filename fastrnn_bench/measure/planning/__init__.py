"""Turns flags and config files into the rows to measure."""
