"""`tune`: which codec pays on these links and these shapes."""

import dataclasses
import html
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import PartitionSpec as P

from gradopt_jax.backend import boxes
from gradopt_jax.backend.tracing import with_default_promotion
from gradopt_jax.checks.arguments import unknown
from gradopt_jax.checks.shapes import shapes_by_path
from gradopt_jax.codecs import floats, noise, trees
from gradopt_jax.codecs.cast import Cast
from gradopt_jax.codecs.identity import Identity
from gradopt_jax.codecs.quantize import Quantize
from gradopt_jax.gradients.synced import synced_value_and_grad
from gradopt_jax.mesh import axes, shards, stacking
from gradopt_jax.mesh.axes import Axis, AxisName
from gradopt_jax.reports import source
from gradopt_jax.reports.trials import Task, Trial
from gradopt_jax.stats import display

_CANDIDATES = Cast(jnp.bfloat16), Quantize(8), Quantize(4), Quantize(2)
_OF_LOSS = {"argnums", "has_aux", "holomorphic", "microbatches", "weight"}
_FIGURES = "time_ms", "bytes_sent", "relative_error"
_MARGIN = 1.1


@dataclasses.dataclass(frozen=True)
class Tuning:
    """Holds the result of `tune`: each codec's trial, and the codec to choose.

    Attributes:
        table: One `Trial` a codec, with dense first.
        best: Of the codecs within 10% of the fastest, the one that errs least.
    """

    table: tuple[Trial, ...]
    best: Any

    @property
    def call(self) -> str:
        """The code to paste for the `best` codec."""
        return next(trial.call for trial in self.table if trial.codec is self.best)

    def _advice(self) -> str:
        if jax.process_count() > 1:
            return self.call
        return f"{self.call}\nThis job has one process, so no link between hosts was timed."

    def _cells(self) -> list[list[str]]:
        rows = []
        for trial in self.table:
            name = source.of(trial.codec, repr(trial.codec))
            figures = [display.number(x, getattr(trial, x)) for x in _FIGURES]
            rows.append([name + " (best)" * (trial.codec is self.best), *figures])
        return [["codec", "time", "sent", "relative error"], *rows]

    def summary(self) -> str:
        """Returns the table and the call as lines of text."""
        return f"{display.text_table(self._cells())}\n\n{self._advice()}"

    def _repr_html_(self) -> str:
        return f"{display.html_table(self._cells())}<pre>{html.escape(self._advice())}</pre>"


@with_default_promotion
def tune(
    params: optax.Params,
    axis_name: AxisName,
    codecs: Sequence[trees.CodecOrRule] | None = None,
    *,
    loss_fn: Callable[..., Any] | None = None,
    args: Sequence[Any] = (),
    gradients: optax.Updates | None = None,
    **options: Any,
) -> Tuning:
    """Times `synced_value_and_grad` with each codec, and a dense one, on the ambient mesh.

    Call it outside `jit`, in every process. All of them get the same answer. With `loss_fn`, it
    times your model's whole gradient, and otherwise only the sync.

    Args:
        params: The parameters or an NNX module. Without `loss_fn`, their shapes will do.
        axis_name: The replica axis.
        codecs: Codecs or rules to try. By default, bfloat16 and 8, 4 and 2 bits. One that needs
            error feedback is tried in `all_reduce`, and can be best only if its error is measured.
        loss_fn: The loss function.
        args: What `loss_fn` takes beside the parameters, as in `args=[batch]`.
        gradients: Without `loss_fn`, a sample, shaped like the parameters or stacked by
            `value_and_grad`. With neither, codecs are ranked by their error on random values.
        **options: Any of `synced_value_and_grad`, such as `param_specs`, `weights` and `has_aux`.

    Returns:
        A record whose `table` has each codec's `time_ms`, `bytes_sent` and `relative_error`, with
        dense first. Its `best` is the codec that errs least of those within 10% of the fastest,
        and its `call` is the code to paste. Print its `summary()`.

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
    _check_options(owner, options, loss_fn, args, gradients)
    # An `nnx.DiffState` has a position, and a filter for the variables that are trained.
    argnums, is_module = options.get("argnums", 0), boxes.is_module(params)
    position = getattr(argnums, "argnum", argnums)
    if not isinstance(position, int):
        raise TypeError(f"{owner}: argnums must be the one position of `params`.")
    trained = boxes.params_of(params, getattr(argnums, "filter", None))
    if loss_fn is None:
        trained, sample = _stand_ins(owner, trained, gradients, axis, options.get("param_specs"))
        arguments = [trained, jax.tree.leaves(sample)]  # In boxes, it would be taken for weights.
        task = Task(_linear_loss, arguments, trained, axis_name, options, is_module)
    else:
        arguments = list(args)
        arguments.insert(position % (len(args) + 1), params)
        task = Task(loss_fn, arguments, trained, axis_name, options, is_module)

    dense = Identity()
    others = [c for c in (_CANDIDATES if codecs is None else codecs) if c not in (None, dense)]
    trials = task.tried([dense, *others])
    if loss_fn is not None or gradients is not None:
        return Tuning(tuple(trials), choose(trials))
    # How well feedback serves a codec cannot be told from random values.
    best = choose([trial for trial in trials if not task.needs_feedback(trial.codec)])
    return Tuning(tuple(dataclasses.replace(x, relative_error=math.nan) for x in trials), best)


def _check_options(
    owner: str, options: Mapping[str, Any], loss_fn: Any, args: Any, gradients: Any
) -> None:
    known = inspect.getfullargspec(synced_value_and_grad).kwonlyargs
    for name in options.keys() - set(known):
        raise unknown(owner, "option", name, known)
    if not isinstance(args, list | tuple):
        raise TypeError(f"{owner}: args must be a list, as in args=[batch].")
    if loss_fn is not None and gradients is not None:
        raise ValueError(f"{owner}: it takes the gradients from loss_fn, so leave out `gradients`.")
    for name in [*_OF_LOSS.intersection(options), *["args"] * len(args)] * (loss_fn is None):
        raise ValueError(f"{owner}: `{name}` is about the loss, so also pass loss_fn.")


def choose(trials: Sequence[Trial]) -> Any:
    """Returns the codec that errs least among those within 10% of the fastest.

    Of codecs with equal errors, it picks the one that sends the most bytes.
    """
    limit = _MARGIN * min(trial.time_ms for trial in trials)
    quick = [trial for trial in trials if trial.time_ms <= limit]
    return min(quick, key=lambda trial: (trial.relative_error, -trial.bytes_sent)).codec


def _linear_loss(params: optax.Params, sample: Sequence[jax.Array]) -> jax.Array:
    """Returns a loss whose gradient on each replica is its entry of each leaf in `sample`."""

    def term(x: jax.Array, each: jax.Array) -> jax.Array:
        whole = shards.placed(x, P(*shards.placement(each)[1:]))  # Explicit axes want to be told.
        return (whole * each).real.astype(jnp.float32).sum() / len(each)

    return jnp.stack(list(map(term, jax.tree.leaves(params), sample))).sum()


def _stand_ins(
    owner: str, params: optax.Params, sample: Any, axis: Axis, param_specs: shards.ParamSpecs
) -> tuple[optax.Params, optax.Updates]:
    """Returns parameters, and a gradient for each replica: the sample, or random values."""
    # Integers have no gradient to send, nor has a leaf such as an Equinox module's function.
    is_trained = jax.tree.map(lambda x: hasattr(x, "dtype") and floats.is_numeric(x), params)
    params, sample = _only(is_trained, params), _only(is_trained, sample)
    leaves, structure = jax.tree.flatten(params)
    specs = shards.specs_of(owner, params, param_specs, concrete=True)
    # A replica's own gradient is whole along the replica axes, even under FSDP.
    whole = [shards.without(spec, axis.names) for spec in specs]
    names = tuple(dict.fromkeys([*axis.names, *shards.names_in(specs)]))

    def on_device(given: list[jax.Array]) -> Any:
        seed = noise.seed_from(jax.random.key(axis.index()))
        own = given or [_random(x, spec, seed) for x, spec in zip(leaves, whole, strict=True)]
        values = [_random(x, spec, jnp.uint32(0)) for x, spec in zip(leaves, specs, strict=True)]
        return values, stacking.add_replica_axis(own)

    def made(given: list[jax.Array]) -> Any:
        results = specs, [P(axis.name, *spec) for spec in whole]
        return shards.map_shards(on_device, names, [given], [whole if given else []], results)

    is_stacked = sample is not None and shapes_by_path(sample) != shapes_by_path(params)
    values, stacks = jax.jit(made)([] if is_stacked else jax.tree.leaves(sample))
    return structure.unflatten(values), sample if is_stacked else structure.unflatten(stacks)


def _only(wanted: Any, tree: Any) -> Any:
    return None if tree is None else jax.tree.map(lambda a, x: x if a else None, wanted, tree)


def _random(like: Any, spec: P, seed: jax.Array) -> jax.Array:
    """Returns one device's shard of an array of random values."""
    shape = shards.local_shape(like.shape, spec)
    bell = noise.uniform(seed, math.prod(shape)) - noise.uniform(~seed, math.prod(shape))
    return bell.reshape(shape).astype(like.dtype)
