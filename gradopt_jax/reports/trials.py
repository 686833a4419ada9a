"""Times one codec for `tune`, through the call that a user would make."""

import dataclasses
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.experimental import multihost_utils

from gradopt_jax.backend import sums
from gradopt_jax.backend.tracing import partition
from gradopt_jax.codecs import floats, trees
from gradopt_jax.gradients.call import has_gradient
from gradopt_jax.gradients.stacked import value_and_grad
from gradopt_jax.gradients.synced import synced_value_and_grad
from gradopt_jax.mesh import axes, shards
from gradopt_jax.mesh.axes import AxisName
from gradopt_jax.replicas.all_reduce import all_reduce
from gradopt_jax.reports import source
from gradopt_jax.reports.audit import audit_compiled
from gradopt_jax.stats import norms

_REPEATS = 7
_OF_ALL_REDUCE = "param_specs", "local_replicas", "min_size"
_OF_PARTS = "argnums", "has_aux", "holomorphic"


@dataclasses.dataclass(frozen=True)
class Trial:
    """Records the time, the bytes and the error of a sync with one codec.

    Attributes:
        codec: What was tried. Dense is `Identity()`.
        time_ms: The median time of the slowest process, encoding included.
        bytes_sent: What one replica sends in a sync.
        relative_error: The error in the gradient, over its norm. NaN without a
            sample or a loss.
        call: The code to paste.
    """

    codec: Any
    time_ms: float
    bytes_sent: int
    relative_error: float
    call: str = ""


@dataclasses.dataclass(frozen=True)
class Task:
    """A gradient to time: that of `loss_fn(*arguments)`, with the options of the one-line call."""

    loss_fn: Callable[..., Any]
    arguments: Sequence[Any]
    params: optax.Params
    axis_name: AxisName
    options: Mapping[str, Any]
    is_module: bool
    """The user's model is an NNX module, whose state only the functions of `gx.nnx` write back."""

    def needs_feedback(self, codec: trees.CodecOrRule) -> bool:
        """Returns whether the one-line call would refuse a codec, or what a rule picks."""
        leaves = trees.describe(self._trained, trees.as_rule(codec, "tune"))
        return any(x.codec.unbiased() is None for x in leaves)

    @property
    def _trained(self) -> optax.Params:
        return jax.tree.map(lambda x: x if has_gradient(x) else None, self.params)

    def _function(self, plain: Callable[..., Any]) -> Callable[..., Any]:
        """Returns the form of a gradient function for this kind of model."""
        if not self.is_module:
            return plain
        import gradopt_jax.nnx  # Only now, since it imports Flax.

        return getattr(gradopt_jax.nnx, plain.__name__)

    def _source(self, plain: Callable[..., Any], *args: str, **options: Any) -> str:
        """Returns the call of a gradient function that the user is to paste."""
        name = f"nnx.{plain.__name__}" if self.is_module else plain.__name__
        axis = source.of(self.axis_name, "axis_name")
        return source.call(name, "loss_fn", axis, *args, **options)

    def tried(self, codecs: Sequence[trees.CodecOrRule]) -> list[Trial]:
        """Returns a trial for each codec. The first is the dense one."""
        runs: list[Callable[[], optax.Updates]] = []
        found, exact = [], None
        for codec in codecs:
            run, sent, call = self._compiled(codec, is_dense=not runs)
            gradients = run()
            exact = gradients if not runs else exact
            error = float(_relative_error(gradients, exact))
            runs.append(run)
            found.append(Trial(codec, 0.0, sent, error, call))

        # The codecs take turns, so that other load on the machine or the link slows all alike.
        rounds = [list(map(_seconds, runs)) for _ in range(_REPEATS)]
        medians = [statistics.median(seconds) for seconds in zip(*rounds, strict=True)]
        with jax.set_mesh(None):
            everywhere = multihost_utils.process_allgather(np.array(medians, np.float32))
        slowest = np.reshape(everywhere, (-1, len(runs))).max(0)
        pairs = zip(found, slowest, strict=True)
        return [dataclasses.replace(trial, time_ms=1000 * float(x)) for trial, x in pairs]

    def _compiled(self, codec: trees.CodecOrRule, is_dense: bool) -> tuple[Any, int, str]:
        """Returns a function that computes the gradient, the bytes that it sends, and its call."""
        make = self._with_feedback if self.needs_feedback(codec) else self._in_one_line
        step, state, call = make(codec, is_dense)
        # What is no array, such as a flag, stays outside the compiled step.
        arrays, rebuild = partition(list(self.arguments), shards.is_array)
        jitted = jax.jit(lambda arrays, state: step(rebuild(arrays), state))
        compiled = jitted.lower(arrays, state).compile()

        def run() -> optax.Updates:
            return jax.block_until_ready(compiled(arrays, state))[0]

        return run, audit_compiled(compiled).bytes_sent, call

    def _in_one_line(self, codec: trees.CodecOrRule, is_dense: bool) -> tuple[Any, Any, str]:
        options = {k: x for k, x in self.options.items() if not (is_dense and k == "weights")}
        make = self._function(synced_value_and_grad)
        grad_fn = make(self.loss_fn, self.axis_name, codec, **options)

        def step(arguments: Sequence[Any], _: None) -> Any:
            value, gradients, *stats = grad_fn(*arguments)
            # The loss is returned too, or its forward pass and its gathers might be left out.
            return gradients, jax.tree.leaves(value)[0], stats

        given = [] if is_dense else [source.of(codec, "codec")]
        return step, None, self._source(synced_value_and_grad, *given, **options)

    def _with_feedback(self, codec: trees.CodecOrRule, _: bool) -> tuple[Any, Any, str]:
        specs = shards.specs_of(
            "tune", self._trained, self.options.get("param_specs"), concrete=True
        )
        is_fsdp = not set(axes.axis_names(self.axis_name)).isdisjoint(shards.names_in(specs))
        refused = sorted(self.options.keys() - {*_OF_ALL_REDUCE, *_OF_PARTS})
        if is_fsdp or refused:
            cause = "FSDP" if is_fsdp else f"`{refused[0]}`"
            raise ValueError(
                f"tune: {codec!r} needs the error feedback of all_reduce, which does not go with "
                f"{cause}. Try Quantize or Cast."
            )
        of_tx, of_parts = (
            {k: x for k, x in self.options.items() if k in names}
            for names in (_OF_ALL_REDUCE, _OF_PARTS)
        )
        tx = all_reduce(self.axis_name, codec, **of_tx)
        grad_fn = self._function(value_and_grad)(self.loss_fn, self.axis_name, **of_parts)
        likes = jax.eval_shape(lambda: self._trained)

        def step(arguments: Sequence[Any], state: optax.OptState) -> Any:
            value, parts = grad_fn(*arguments)
            return *tx.update(parts, state, likes), jax.tree.leaves(value)[0]

        axis = source.of(self.axis_name, "axis_name")
        reducer = source.call("all_reduce", axis, source.of(codec, "codec"), **of_tx)
        parts = self._source(value_and_grad, **of_parts)
        return step, tx.init(self._trained), f"grad_fn, tx = {parts}, optax.chain({reducer}, tx)"


def _seconds(run: Callable[[], Any]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def _relative_error(found: optax.Updates, exact: optax.Updates) -> jax.Array:
    pairs = zip(jax.tree.leaves(found), jax.tree.leaves(exact), strict=True)
    return _error_of_pairs([pair for pair in pairs if has_gradient(pair[1])])


@jax.jit
def _error_of_pairs(pairs: Sequence[tuple[jax.Array, jax.Array]]) -> jax.Array:
    size = error = jnp.zeros(2)
    for x, exact in pairs:
        size += sums.squares(floats.widen(exact))
        error += sums.squares(floats.widen(x) - floats.widen(exact))
    return norms.norm(error) * floats.inverse_or_zero(norms.norm(size))
