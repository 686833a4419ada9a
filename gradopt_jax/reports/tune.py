"""`tune`: which codec pays on these links and these shapes."""

import dataclasses
import functools
import math
import statistics
import time
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.experimental import multihost_utils
from jax.sharding import PartitionSpec as P

from gradopt_jax.backend import sums
from gradopt_jax.backend.tracing import with_default_promotion
from gradopt_jax.checks.shapes import shapes_by_path
from gradopt_jax.codecs import floats, noise, trees
from gradopt_jax.codecs.block_top_k import BlockTopK
from gradopt_jax.codecs.cast import Cast
from gradopt_jax.codecs.identity import Identity
from gradopt_jax.codecs.power_sgd import PowerSGD
from gradopt_jax.codecs.quantize import Quantize
from gradopt_jax.codecs.sign import Sign
from gradopt_jax.mesh import axes, shards, stacking
from gradopt_jax.mesh.axes import Axis, AxisName
from gradopt_jax.replicas.all_reduce import all_reduce
from gradopt_jax.stats import display, norms
from gradopt_jax.stats.getters import distributed_stats

_CANDIDATES = Cast(jnp.bfloat16), Quantize(8), Quantize(4), Sign(), BlockTopK(1, 16), PowerSGD(4)
_REPEATS = 5
_MARGIN = 1.1


@dataclasses.dataclass(frozen=True)
class Trial:
    """Records the time, the bytes and the error of a sync with one codec.

    Attributes:
        codec: What was tried. Dense is `Identity()`.
        time_ms: The median time of the slowest process, encoding included.
        bytes_sent: What one replica sends in a sync.
        relative_error: The error in the sample gradients' mean, over its norm. NaN without a
            sample.
    """

    codec: Any
    time_ms: float
    bytes_sent: int
    relative_error: float


@dataclasses.dataclass(frozen=True)
class Tuning:
    """Holds the result of `tune`: each codec's trial, and the codec to choose.

    Attributes:
        table: One `Trial` a codec, with dense first.
        best: Of the codecs within 10% of the fastest, the one that errs least.
    """

    table: tuple[Trial, ...]
    best: Any

    def _cells(self) -> list[list[str]]:
        rows = [
            [
                f"{trial.codec!r}{' (best)' * (trial.codec is self.best)}",
                *(display.number(name, x) for name, x in list(vars(trial).items())[1:]),
            ]
            for trial in self.table
        ]
        return [["codec", "time", "sent", "relative error"], *rows]

    def summary(self) -> str:
        """Returns the table as lines of text."""
        return display.text_table(self._cells())

    def _repr_html_(self) -> str:
        return display.html_table(self._cells())


@with_default_promotion
def tune(
    params: optax.Params,
    axis_name: AxisName,
    codecs: Sequence[trees.CodecOrRule] | None = None,
    *,
    gradients: optax.Updates | None = None,
    param_specs: shards.ParamSpecs = None,
    local_replicas: int | None = None,
) -> Tuning:
    """Times an `all_reduce` with each codec, and a dense one, on the ambient mesh.

    Call it outside `jit`, in every process. All of them get the same answer.

    Args:
        params: The parameters, or their `jax.ShapeDtypeStruct`s.
        axis_name: The replica axis.
        codecs: Codecs or rules to try. By default, six from `Cast` to `PowerSGD`.
        gradients: A sample, shaped like the parameters or stacked by `value_and_grad`. Without
            one, codecs are ranked by their error on random values.
        param_specs: The parameters' PartitionSpecs, if they are sharded over Auto mesh axes.
        local_replicas: How many neighbouring replicas share a fast link, as for `all_reduce`.

    Returns:
        A record whose `table` has each codec's `time_ms`, `bytes_sent` and `relative_error`, with
        dense first. Its `best` is the codec that errs least of those within 10% of the fastest.
        Print its `summary()`.

    Examples:
        >>> with jax.set_mesh(jax.make_mesh((2,), ("data",))):
        ...     dense, cast = gx.tune(jnp.zeros(4096), "data", [gx.Cast(jnp.bfloat16)]).table
        >>> round(dense.bytes_sent / cast.bytes_sent, 1)
        2.0
    """
    axes.check_axis_name("tune", axis_name)
    owner = axes.label("tune", axis_name)
    axis = axes.find(axis_name, owner)
    if axis.bound or any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(params)):
        raise ValueError(f"{owner}: it reads a clock, so call it outside jit and shard_map.")
    if codecs is not None and not isinstance(codecs, list | tuple):
        raise TypeError(f"{owner}: codecs must be a list, as in [Quantize(4)], not {codecs!r}.")
    dense = Identity()
    # Integer parameters have no gradient to send.
    has_gradient = jax.tree.map(floats.is_numeric, params)
    params, gradients = _only(has_gradient, params), _only(has_gradient, gradients)
    others = [c for c in (_CANDIDATES if codecs is None else codecs) if c not in (None, dense)]
    reducer = functools.partial(all_reduce, param_specs=param_specs, local_replicas=local_replicas)
    txs = [(c, reducer(axis_name, c)) for c in (dense, *others)]
    stacked = _stacked(owner, params, gradients, axis, param_specs)
    likes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), params)
    trials = [_try(codec, tx, tx.init(params), likes, stacked) for codec, tx in txs]
    best = choose(trials)
    if gradients is None:
        trials = [dataclasses.replace(trial, relative_error=math.nan) for trial in trials]
    return Tuning(tuple(trials), best)


def _only(wanted: Any, tree: Any) -> Any:
    return None if tree is None else jax.tree.map(lambda a, x: x if a else None, wanted, tree)


def choose(trials: Sequence[Trial]) -> Any:
    """Returns the codec that errs least among those within 10% of the fastest.

    Of codecs with equal errors, it picks the one that sends the most bytes.
    """
    limit = _MARGIN * min(trial.time_ms for trial in trials)
    quick = [trial for trial in trials if trial.time_ms <= limit]
    return min(quick, key=lambda trial: (trial.relative_error, -trial.bytes_sent)).codec


def _stacked(
    owner: str, params: optax.Params, sample: Any, axis: Axis, param_specs: shards.ParamSpecs
) -> Any:
    """Gradients for plain `jit`: the sample, or random values."""
    if sample is not None and shapes_by_path(sample) != shapes_by_path(params):
        return sample
    leaves, structure = jax.tree.flatten(params)
    specs = shards.specs_of(owner, params, param_specs)
    names = (*axis.names, *shards.names_in(specs))

    def random(x: Any, spec: P, seed: jax.Array) -> jax.Array:
        shape = shards.local_shape(x.shape, spec)
        bell = noise.uniform(seed, math.prod(shape)) - noise.uniform(~seed, math.prod(shape))
        return bell.reshape(shape).astype(x.dtype)

    def on_device(given: Any) -> Any:
        seed = noise.seed_from(jax.random.key(axis.index()))
        pairs = zip(leaves, specs, strict=True)
        return stacking.add_replica_axis(given or [random(x, spec, seed) for x, spec in pairs])

    given, outputs = jax.tree.leaves(sample), [P(axis.name, *spec) for spec in specs]
    stack = jax.jit(
        lambda x: shards.map_shards(on_device, names, [x], [specs if x else []], outputs)
    )
    return structure.unflatten(stack(given))


def _try(
    codec: Any,
    tx: optax.GradientTransformation,
    state: optax.OptState,
    params: optax.Params,
    gradients: optax.Updates,
) -> Trial:
    """Compiles and runs one `all_reduce`, and then times it `_REPEATS` times."""
    step = jax.jit(lambda gradients, state: tx.update(gradients, state, params), donate_argnums=1)
    output, state = step(gradients, state)
    error = float(_relative_error(output, gradients))
    sent, seconds = int(distributed_stats(state).total_bytes_communicated), []
    for _ in range(_REPEATS):
        start = time.perf_counter()
        _, state = jax.block_until_ready(step(gradients, state))
        seconds.append(time.perf_counter() - start)
    with jax.set_mesh(None):
        medians = multihost_utils.process_allgather(np.float32(statistics.median(seconds)))
    return Trial(codec, 1000 * float(np.max(medians)), sent, 0 if codec == Identity() else error)


@jax.jit
def _relative_error(output: Any, gradients: optax.Updates) -> jax.Array:
    size = error = jnp.zeros(2)
    for x, each in zip(jax.tree.leaves(output), jax.tree.leaves(gradients), strict=True):
        mean = floats.widen(each.mean(0))
        size, error = size + sums.squares(mean), error + sums.squares(floats.widen(x) - mean)
    return norms.norm(error) * floats.inverse_or_zero(norms.norm(size))
