from pathlib import Path

import nbformat
import pytest
from helpers import sampled_in_ci
from nbclient import NotebookClient

FOLDER = Path(__file__).parent.parent / "notebooks"
NOTEBOOKS = sorted(path.name for path in FOLDER.glob("*.ipynb"))
# The others take ten minutes, and the studies among the tests cover the same ground.
SHORTER = [name for name in NOTEBOOKS if name.startswith(("1-", "3-"))]


def outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", ())]


def figures(notebook):
    return sum("image/png" in output.get("data", ()) for output in outputs(notebook))


@pytest.mark.slow
@pytest.mark.parametrize("name", sampled_in_ci(NOTEBOOKS, *SHORTER))
def test_a_notebook_runs_without_warnings_and_draws_its_saved_figures(name, monkeypatch):
    monkeypatch.setenv("TQDM_DISABLE", "1")
    monkeypatch.delenv("MPLBACKEND", raising=False)
    notebook = nbformat.read(FOLDER / name, as_version=4)
    saved = figures(notebook)
    NotebookClient(notebook, timeout=900, resources={"metadata": {"path": FOLDER}}).execute()
    assert figures(notebook) == saved > 0
    assert not [output.text for output in outputs(notebook) if "MesokinWarning" in str(output)]
