"""The notebooks run as they are."""

import nbformat
import pytest
from nbclient import NotebookClient

from tests.support.helpers import (
    ROOT,
)

pytestmark = [pytest.mark.real, pytest.mark.usefixtures("one_thread")]


@pytest.mark.parametrize("path", sorted((ROOT / "notebooks").glob("*.ipynb")), ids=lambda p: p.stem)
def test_a_notebook_runs_and_plots(path):
    notebook = nbformat.read(path, as_version=4)
    NotebookClient(notebook, timeout=900, resources={"metadata": {"path": path.parent}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)
