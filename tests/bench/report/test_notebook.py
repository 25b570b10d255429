"""The notebook beside the committed runs."""

import nbformat
import pytest
from nbclient import NotebookClient

from tests.bench.helpers import ROOT, UNINSTALLED


@pytest.mark.slow
def test_the_notebook_runs_and_shows_each_plot():
    notebook = nbformat.read(ROOT / "results/explore.ipynb", as_version=4)
    NotebookClient(notebook).execute(cwd=ROOT / "results", env=UNINSTALLED)
    plots = [cell for cell in notebook.cells if cell.cell_type == "code" and "fb.plot(" in cell.source]
    assert plots and all("image/png" in cell.outputs[-1].data for cell in plots)
