"""The text to train on. It is read as bytes, so any encoding will do."""

from pathlib import Path

import numpy as np

from gradopt_jax.demo.errors import DemoError
from gradopt_jax.demo.model import CONTEXT

# The last tenth is held out, and has to hold one sequence.
MIN_BYTES = 10 * (CONTEXT + 1)


def read(path: Path | None) -> bytes:
    """The file's content, or without a file, the help topics that come with Python."""
    if path is None:
        from pydoc_data.topics import topics

        return "\n".join(topics.values()).encode()
    try:
        text = path.read_bytes()
    except OSError as error:
        raise DemoError(f"Cannot read {path}: {error.strerror}.") from None
    if len(text) < MIN_BYTES:
        fault = f"is too short ({len(text)} bytes)" if text else "is empty"
        raise DemoError(f"{path} {fault}: training needs at least {MIN_BYTES} bytes of text.")
    return text


def split(tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The part to train on, and the part that is held out."""
    cut = len(tokens) - len(tokens) // 10
    return tokens[:cut], tokens[cut:]


def sequences(tokens: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """`count` sequences from random places."""
    windows = np.lib.stride_tricks.sliding_window_view(tokens, CONTEXT + 1)
    return windows[rng.integers(len(windows), size=count)].astype(np.int32)
