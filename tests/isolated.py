"""Runs a check in another process, so that an abort inside XLA fails one test and no more."""

import functools
import inspect
import multiprocessing
import os
import runpy
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

import jax
import pytest

_SETTINGS = (
    "jax_num_cpu_devices",
    "jax_compilation_cache_dir",
    "jax_persistent_cache_min_compile_time_secs",
)


def call(fn, *args):
    """Returns `fn(*args)`, where `fn` stands at the top level of a test file."""
    try:
        return (
            _child().submit(_run, inspect.getfile(inspect.unwrap(fn)), fn.__name__, args).result()
        )
    except BrokenProcessPool:
        _child.cache_clear()
        pytest.fail("The process aborted.", pytrace=False)


@functools.cache
def _child():
    """One process serves all calls until it aborts, since it takes seconds to start."""
    settings = {name: jax.config.values[name] for name in _SETTINGS}
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _configure, (settings,))


def _configure(settings):
    # A simulated device blocks a thread in each collective, and XLA starts several at once. With
    # only one thread a device, they can all wait for each other.
    os.environ.setdefault("PJRT_NPROC", "24")
    for name, value in settings.items():
        jax.config.update(name, value)


_load = functools.cache(runpy.run_path)


def _run(path, name, args):
    return _load(path)[name](*args)
