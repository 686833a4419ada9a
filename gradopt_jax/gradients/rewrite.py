"""Traces JAX's own gradient on the whole batch, and runs it with its sums over the batch split."""

import contextlib
import functools
import warnings
from collections.abc import Container, Sequence
from typing import Any

import jax
from jax.sharding import PartitionSpec as P

from gradopt_jax.backend import boxes
from gradopt_jax.checks.shapes import path_name
from gradopt_jax.gradients.call import Call, Result
from gradopt_jax.gradients.fsdp import Traffic
from gradopt_jax.gradients.graph import Graph
from gradopt_jax.gradients.plan import Plan
from gradopt_jax.gradients.replay import Replay
from gradopt_jax.mesh import layout, shards
from gradopt_jax.mesh.axes import Axis

_WORTH_A_WARNING = 2**12


class Rewrite:
    """The gradient of one call under plain `jit`.

    Attributes:
        parameters: The value in the program of each of `arrays`.
        gradients: The value of each one's gradient.
    """

    def __init__(self, call: Call, axis: Axis, arrays: Sequence[jax.Array]) -> None:
        self._call, self._axis, self._arrays = call, axis, arrays
        traced, shapes = _trace_on_split_batch(call, axis, arrays)
        self._structure, program = jax.tree.structure(shapes), Graph(traced, axis.names)
        self.parameters = program.main.inputs
        self.gradients = program.main.outputs[len(program.main.outputs) - len(arrays) :]
        self.plan = Plan.best(program, self.gradients, axis.size)

    def run(self, traffic: Traffic | None = None, scale: int = 1) -> Result:
        """Returns JAX's loss and aux, and its gradients, each an array or `Parts`."""
        replay = Replay(self.plan, self._axis, traffic, scale)
        return self._structure.unflatten(replay.run(self.plan.program.main, self._arrays))

    def warn_of_uncompressed(self, lossy: Container[int]) -> None:
        """Names the large leaves, of those numbered in `lossy`, that XLA will sum itself."""
        if self._axis.size == 1:
            return
        paths = [path_name(path) for path, _ in boxes.leaves_with_path(self._call.params)]
        found = [(i, x) for i, x in self.plan.uncompressed(_WORTH_A_WARNING) if i in lossy]
        if found:
            (i, step), more = found[0], len(found) - 1
            warnings.warn(
                f'{self._call.loss.owner}: the gradient of "{paths[i]}"'
                f"{f' and of {more} more leaves' * (more > 0)} is exact, but is not compressed. It "
                f"passes through `{step.eqn.primitive.name}` at {step.line}, where its "
                f"sum over the batch cannot be split into {self._axis.size} parts. Either the "
                "replicas do not divide the batch, or that operation is not linear in the "
                "gradient, mixes the replicas' examples or communicates itself. To accept this, "
                "have a rule return None for the leaf.",
                stacklevel=1,
            )


def _trace_on_split_batch(call: Call, axis: Axis, arrays: Sequence[jax.Array]) -> Any:
    """Traces the gradient. If no argument's type splits it over an Explicit axis, the batch's does.

    Otherwise every replica would compute the whole of a batch that came from the host.
    """

    def is_split(x: Any) -> bool:
        return isinstance(x, jax.Array) and any(
            shards.only(shards.spec_of_type(jax.typeof(x)), axis.names)
        )

    def split(x: Any) -> Any:
        if not (layout.is_array(x) and x.ndim and x.shape[0] % axis.size == 0):
            return x
        return jax.sharding.reshard(x, P(axis.name, *shards.spec_of_type(jax.typeof(x))[1:]))

    at, own = call.batch_position, call.loss.positions(len(call.args))
    others = [x for i, x in enumerate(call.args) if i not in own], call.kwargs
    is_explicit = set(axis.names) <= set(jax.sharding.get_abstract_mesh().explicit_axes)
    if at is not None and is_explicit and not any(map(is_split, jax.tree.leaves(others))):
        # JAX refuses some programs once their batch is typed. They are then traced as they came.
        with contextlib.suppress(Exception):
            return _trace(call.replacing({at: jax.tree.map(split, call.args[at])}), axis, arrays)
    return _trace(call, axis, arrays)


def _trace(call: Call, axis: Axis, arrays: Sequence[jax.Array]) -> Any:
    """Returns the gradient's jaxpr and the shapes of its result.

    A model that names the replica axis, as `lax.pmean` does, runs as that axis's only replica.
    """

    def traced(value: Any) -> Any:
        grad_fn = jax.value_and_grad(value, has_aux=True)
        return jax.make_jaxpr(grad_fn, return_shape=True)(list(arrays))

    def alone(value: Any, name: Any) -> Any:
        mapped = jax.vmap(value, in_axes=None, axis_name=name, axis_size=1)
        return lambda arrays: layout.drop_replica_axis(mapped(arrays))

    with contextlib.suppress(NameError):
        return traced(call.value)
    return traced(functools.reduce(alone, axis.names, call.value))
