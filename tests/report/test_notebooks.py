import os
import sys
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

NOTEBOOKS = Path(__file__).parents[2] / "experiments"


@pytest.mark.parametrize("name", ["capacity_planning", "dram_study"])
def test_a_notebook_is_stored_clean_and_runs(name, tmp_path, monkeypatch):
    notebook = nbformat.read(NOTEBOOKS / f"{name}.ipynb", as_version=4)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert not any(cell.outputs or cell.execution_count for cell in cells)

    # The kernel of this environment, and none of the user's own Jupyter set-up.
    monkeypatch.setenv("JUPYTER_PATH", os.path.join(sys.prefix, "share", "jupyter"))
    for variable in ("JUPYTER_DATA_DIR", "JUPYTER_CONFIG_DIR", "IPYTHONDIR"):
        monkeypatch.setenv(variable, str(tmp_path / "jupyter"))
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()

    shown = [(cell.source, output.data) for cell in cells for output in cell.outputs if "data" in output]
    figures = [source for source, data in shown if "image/png" in data]
    assert figures == [cell.source for cell in cells if ".figure(" in cell.source]
    assert any('class="verdict"' in data.get("text/html", "") for _, data in shown)
    assert not [source for source, data in shown if not data.keys() & {"image/png", "text/html"}]
