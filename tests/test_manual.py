"""The notebooks, and the Python examples of the README and the manual, run."""

import re
from pathlib import Path

import jax
import nbclient
import nbformat
import pytest

ROOT = Path(__file__).parents[1]
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = sorted(page for page in ROOT.glob("docs/*.md") if EXAMPLE.search(page.read_text()))


def run(page, names):
    for example in EXAMPLE.findall(page.read_text()):
        exec(compile(example, page.name, "exec"), names)


@pytest.fixture(scope="module")
def quick_start():
    """What the README's example leaves behind. The manual's examples go on from there."""
    with jax.set_mesh(None):
        run(ROOT / "README.md", names := {})
        return names, jax.sharding.get_mesh()


@pytest.mark.versions
def test_the_readmes_example_trains_on_fewer_bytes(quick_start):
    names, _ = quick_start
    assert names["loss"] < 0.1
    assert names["metrics"]["compression/average_compression_ratio"] < 0.15


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_examples_run(page, quick_start, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names, mesh = quick_start
    with jax.set_mesh(mesh):
        run(page, dict(names))
    if "tensorboardX" in page.read_text():
        assert b"gradients/last" in next(tmp_path.glob("**/events.out*")).read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.name)
def test_a_notebook_is_saved_with_its_pictures_and_runs(path):
    def pictures():
        outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
        return sum("image/png" in output.get("data", {}) for output in outputs)

    notebook = nbformat.read(path, as_version=4)
    saved = pictures()
    nbclient.NotebookClient(notebook, timeout=600).execute()
    assert pictures() == saved > 0
