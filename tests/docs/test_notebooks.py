import nbformat
import pytest
from nbclient import NotebookClient

from ..support.data import ROOT


@pytest.mark.parametrize("path", sorted((ROOT / "notebooks").glob("*.ipynb")), ids=lambda path: path.stem)
def test_the_notebook_runs_and_shows_views(path):
    notebook = NotebookClient(nbformat.read(path, 4), timeout=200).execute()
    shown = [output["data"] for cell in notebook.cells for output in cell.get("outputs", ()) if "data" in output]
    pages = [data["text/html"] for data in shown if "text/html" in data]
    assert pages and all("text/plain" in data for data in shown)
    assert not any("<script" in page for page in pages)
