"""A run that sites left in a store goes on with every later version.

To save a sample, run this file with the name of the format's folder. Never replace a file.
"""

import sys
import tempfile
import time
from pathlib import Path

import jax
import numpy as np
import pytest

import gradopt_jax as gx

FOLDER = Path(__file__).parent
CODECS = {"w": gx.Quantize(2), "k": gx.BlockTopK(1, 16), "s": gx.Sign(), "b": None}
SHAPES = {"w": (40, 30), "k": (1100,), "s": (33, 32), "b": (3,)}


def wave(phase):
    return {
        k: np.float32(np.sin(phase + np.arange(np.prod(x)) ** 1.5)).reshape(x)
        for k, x in SHAPES.items()
    }


def site_in(folder, name):
    return gx.Site(folder, name, wave(0), 1, lambda path, _: CODECS[path], grace=0.2)


@pytest.mark.versions
@pytest.mark.parametrize("path", sorted(FOLDER.glob("*/store.npz")), ids=lambda x: x.parent.name)
def test_a_snapshot_and_the_rounds_since_give_the_parameters_that_they_gave_then(path, tmp_path):
    saved = dict(np.load(path))
    for key in (x for x in saved if not x.startswith("agreed/")):
        (tmp_path / key).parent.mkdir(exist_ok=True)
        (tmp_path / key).write_bytes(saved[key].tobytes())
    site = site_in(tmp_path, "a")
    assert site.stats().round == 18
    for name, x in site.close(site.params).items():
        np.testing.assert_allclose(x, saved[f"agreed/{name}"], atol=1e-5)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        site = site_in(folder, "a")
        params = site.params
        for number in range(1, 19):
            params = site.step(jax.tree.map(lambda x, y: x + y / 8, params, wave(number)))
            time.sleep(0.2)
        site.step(params, weight=0)
        site._leader.worker.stop()
        files = {
            x.relative_to(folder).as_posix(): x for x in Path(folder).rglob("*") if x.is_file()
        }
        kept = {
            k: x
            for k, x in files.items()
            if "000000019" not in k and not k.startswith("posts/00000000")
        }
        arrays = {k: np.frombuffer(x.read_bytes(), np.uint8) for k, x in kept.items()}
        arrays |= {f"agreed/{k}": x for k, x in site.params.items()}
        with (FOLDER / sys.argv[1] / "store.npz").open("xb") as file:
            np.savez_compressed(file, **arrays)
