"""The notebooks, and the Python examples of the README and the manual, run."""

import re
import subprocess
import sys
from pathlib import Path

import nbclient
import nbformat
import pytest

import gradopt_jax as gx

ROOT = Path(__file__).parents[1]
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = sorted(page for page in ROOT.glob("docs/*.md") if EXAMPLE.search(page.read_text()))


def run(page, folder):
    """What a page's examples print, as one program in a process of its own."""
    program = "\n".join(EXAMPLE.findall(page.read_text()))
    command = [sys.executable, "-W", "error::UserWarning", "-c", program]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.core
@pytest.mark.slow
@pytest.mark.versions
def test_the_readmes_program_trains_on_a_seventh_of_the_bytes(tmp_path):
    loss, sent = re.findall(r"[\d.]+", run(ROOT / "README.md", tmp_path))
    assert float(loss) < 0.01 and 0 < int(sent) < 2 * (3 / 4) * 4 * 64**2 / 7


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_examples_run(page, tmp_path):
    run(page, tmp_path)
    if "tensorboardX" in page.read_text():
        assert b"gradients/last" in next(tmp_path.glob("**/events.out*")).read_bytes()


def test_each_public_name_is_explained_beside_the_api_page():
    pages = [page.read_text() for page in ROOT.glob("docs/*.md") if page.name != "api.md"]
    prose = EXAMPLE.sub("", "\n".join(pages))
    names = [*gx.__all__, *gx.plot.__all__]
    assert [name for name in names if not re.search(rf"[`.]{name}[`(.]", prose)] == []


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.name)
def test_a_notebook_is_saved_with_its_pictures_and_runs(path):
    def pictures():
        outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
        return sum("image/png" in output.get("data", {}) for output in outputs)

    notebook = nbformat.read(path, as_version=4)
    saved = pictures()
    nbclient.NotebookClient(notebook, timeout=600).execute()
    assert pictures() == saved > 0
