"""Saves and restores a run. Only process 0 needs the folder; it tells the others."""

import io
import json
import os
import zipfile
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

import gradopt_jax as gx
from gradopt_jax.demo.errors import DemoError


def claim(folder: Path, purpose: dict[str, Any]) -> None:
    """Notes what the folder's checkpoints are for, and refuses damaged ones or another job's."""
    note = folder / "job.json"
    if not note.exists():
        note.write_text(json.dumps(purpose))
    try:
        noted = json.loads(note.read_bytes())
    except ValueError as error:
        raise _damaged(
            note, error, "If the checkpoints beside it are for this job, delete it"
        ) from None
    if noted != purpose:
        raise DemoError(
            f"The checkpoints in {folder} are for another text or another --steps. Use the same "
            "ones, or another folder."
        )
    for path in sorted(folder.glob("*.npz")):
        try:
            with np.load(io.BytesIO(path.read_bytes())) as file:
                json.loads(str(dict(file)["reports"]))
        except (ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
            raise _damaged(path, error, "To train that run from its start, delete it") from None


def _damaged(path: Path, error: Exception, advice: str) -> DemoError:
    return DemoError(f"{path} is damaged ({error}). {advice}. Otherwise restore it from a copy.")


def save(path: Path, tree: Any, reports: list[dict[str, Any]]) -> None:
    with jax.set_mesh(None):
        arrays = multihost_utils.process_allgather(jax.tree.leaves(tree), tiled=True)
    if jax.process_index() == 0:
        unfinished = path.with_suffix(".partial")
        with unfinished.open("wb") as file:
            np.savez(file, *arrays, reports=json.dumps(reports))
            os.fsync(file.fileno())
        unfinished.replace(path)


def restore(path: Path, like: Any) -> tuple[Any, list[dict[str, Any]]] | None:
    """The saved pytree, resized for today's processes, and the reports so far."""
    content = path.read_bytes() if jax.process_index() == 0 and path.exists() else b""
    with jax.set_mesh(None):
        size = int(multihost_utils.broadcast_one_to_all(np.int32(len(content))))
        if not size:
            return None
        shared = multihost_utils.broadcast_one_to_all(np.frombuffer(content.ljust(size), np.uint8))
    with np.load(io.BytesIO(np.asarray(shared, np.uint8).tobytes())) as file:
        structure = jax.tree.structure(like)
        tree = structure.unflatten([file[f"arr_{i}"] for i in range(structure.num_leaves)])
        return gx.resize_state(tree, jax.device_count()), json.loads(str(file["reports"]))
