"""Draws the figures with matplotlib. `report.plots` chooses which ones a run gets."""
