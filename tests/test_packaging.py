"""The distributed files: the wheel with its configs, and the notebooks."""

import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import matplotlib.pyplot as plt
import nbformat
import pytest

from rdpo_lightning.reports.pages import render_png

REPOSITORY_ROOT = Path(__file__).parents[1]
NOTEBOOK_PATHS = sorted(REPOSITORY_ROOT.glob("notebooks/*.ipynb"))


def test_wheel_runs_quickstart_outside_checkout(policy, tmp_path):
    subprocess.run(
        [sys.executable, "-m", "build", "--no-isolation", "--outdir", "dist", REPOSITORY_ROOT], check=True
    )
    (wheel_path,) = Path("dist").glob("*.whl")
    install_directory = tmp_path / "site"
    with zipfile.ZipFile(wheel_path) as wheel:
        wheel.extractall(install_directory)
    assert {"review.js", "review.css"} <= {path.name for path in install_directory.glob("*/reports/*")}
    program = "import rdpo_lightning.cli as cli; print(cli.__file__); cli.main()"
    args = ["fit", "--config", "configs/quickstart.yaml", "--model.policy", policy, "--data.max_pairs", "8"]
    result = subprocess.run(
        [sys.executable, "-c", program, *args],
        env=os.environ | {"PYTHONPATH": str(install_directory)},
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    )
    assert result.stdout.startswith(str(install_directory))
    assert "45 held-out pairs" in result.stdout
    assert list(Path("runs/quickstart").glob("*/*/export/adapter_model.safetensors"))


@pytest.fixture(params=NOTEBOOK_PATHS, ids=lambda path: path.stem)
def code_cells(request):
    notebook = nbformat.read(request.param, as_version=4)
    nbformat.validate(notebook)
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


@pytest.mark.filterwarnings("ignore:FigureCanvasAgg is non-interactive")
def test_notebook_runs_and_draws_each_stored_plot(code_cells, policy, monkeypatch):
    """The cells run in this process, because a kernel would import torch and transformers again."""
    monkeypatch.setenv("RDPO_POLICY", policy)
    monkeypatch.setenv("RDPO_PAIRS", "40")
    monkeypatch.setenv("RDPO_ENCODER", "")
    monkeypatch.setenv("HF_HUB_DISABLE_PROGRESS_BARS", "1")  # The notebooks set it, and this restores it.
    plt.switch_backend("agg")
    namespace = {"__name__": "__main__"}
    plot_count = 0
    for cell in code_cells:
        plt.close("all")
        exec(compile(cell.source, cell.id, "exec"), namespace)
        images = [render_png(plt.figure(number), dpi=30) for number in plt.get_fignums()]
        assert len(images) == sum("image/png" in output.get("data", {}) for output in cell.outputs), cell.id
        plot_count += len(images)
    plt.close("all")
    assert plot_count > 0


def test_stored_outputs_are_complete_and_have_no_warning_path_or_progress_bar(code_cells):
    assert [cell.execution_count for cell in code_cells] == list(range(1, len(code_cells) + 1))
    for cell in code_cells:
        for output in cell.outputs:
            assert output.output_type != "error", cell.id
            text = output.get("text") or output.data.get("text/plain", "")
            assert not re.search(r"(?<!\S)/\w+/|\w+Warning|\r", text), cell.id
