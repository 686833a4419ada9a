"""Eight simulated devices for the tests, and the names that docstring examples use."""

import collections
import gc
import importlib
import importlib.metadata
import os

# The tests spend their time compiling, and each of these flags halves it.
_FLAGS = "--xla_backend_optimization_level=0"
if importlib.metadata.version("jaxlib").startswith("0.10."):
    _FLAGS += " --xla_cpu_use_fusion_emitters=false"
if not {"GRADOPT_DEFAULT_FLAGS", "GRADOPT_COMPILER"} & set(os.environ):
    os.environ["XLA_FLAGS"] = f"{_FLAGS} {os.environ.get('XLA_FLAGS', '')}"

import jax  # noqa: E402
import optax  # noqa: E402
import pytest  # noqa: E402

import gradopt_jax as gx  # noqa: E402

jax.config.update("jax_num_cpu_devices", 8)
# Tracing makes millions of small objects, and collecting them often takes much of its time.
gc.set_threshold(100_000, 20, 100)


def pytest_configure(config):
    """Most small programs recur from test to test. Each worker keeps its own, so none race."""
    if "GRADOPT_COMPILER" not in os.environ and hasattr(config, "cache"):
        worker = os.environ.get("PYTEST_XDIST_WORKER", "gw0")
        jax.config.update("jax_compilation_cache_dir", str(config.cache.mkdir(f"xla-{worker}")))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def pytest_collection_modifyitems(config, items):
    cases, kept = collections.defaultdict(list), set()
    for item in items:
        cases[item.nodeid.partition("[")[0]].append(item)
    for own in cases.values():
        own = _thinned(own, config.option.markexpr)
        kept.update(own)
        for item in own[:-1]:
            if item.get_closest_marker("wide") and not item.get_closest_marker("core"):
                item.add_marker("long")
    items[:] = [item for item in items if item in kept]


def _thinned(cases, selection):
    """Thins one test's cases out, so that CI stays short, unless GRADOPT_ALL_CASES is set.

    JAX's versions differ in what a test leans on, and hardly in its cases, so one of them does.
    """
    if "GRADOPT_ALL_CASES" in os.environ:
        return cases
    if selection == "versions":
        return [x for x in cases if x.get_closest_marker("versions")][-1:]
    return cases[::2] if cases[0].get_closest_marker("sweep") else cases


def pytest_ignore_collect(collection_path):
    """Flax NNX uses JAX's private names, so a new JAX may come out before an NNX that imports."""
    if collection_path.name == "nnx":
        try:
            importlib.import_module("flax.nnx")
        except ImportError:
            return True


@pytest.fixture(autouse=True)
def _example_names(doctest_namespace):
    doctest_namespace.update(gx=gx, jax=jax, jnp=jax.numpy, optax=optax)


@pytest.fixture(autouse=True, scope="module")
def _drop_compiled_programs():
    """Thousands of live executables exhaust the kernel's limit on memory maps."""
    yield
    jax.clear_caches()
