"""`synced_value_and_grad`: the averaged gradient, sent compressed, with no state."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

from gradopt_jax.backend import boxes
from gradopt_jax.backend.tracing import jit_arrays
from gradopt_jax.checks.shapes import check_sizes, path_name
from gradopt_jax.codecs.base import BaseCodec
from gradopt_jax.codecs.trees import CodecOrRule
from gradopt_jax.gradients import auxiliary, layers
from gradopt_jax.gradients import stacked as gradients
from gradopt_jax.gradients.exchange import Exchange, Place
from gradopt_jax.mesh import axes, constraints, shards
from gradopt_jax.mesh.axes import AxisName
from gradopt_jax.sync import stateless
from gradopt_jax.sync.settings import Settings, relative
from gradopt_jax.sync.wire import Wire


def synced_value_and_grad(
    fn: Callable[..., Any],
    axis_name: AxisName,
    codec: CodecOrRule = None,
    *,
    has_aux: bool = False,
    weight: Callable[[Any], jax.typing.ArrayLike] | None = None,
    weights: CodecOrRule = None,
    per_layer: Callable[[str], bool] | None = None,
    min_size: int = 1024,
    param_specs: Any = None,
) -> Callable[..., tuple[Any, Any]]:
    """Like `jax.value_and_grad`, but the replicas' gradients are sent compressed.

    The gradient comes back averaged, with the parameters' structure, shapes, dtypes and shardings,
    and with the same bits on every replica. There is no state and no error feedback: rounding is
    unbiased, with noise that is seeded from the values.

    A parameter that is sharded over `axis_name` is gathered through `weights`, and its gradient is
    reduce-scattered through `codec`.

    Args:
        fn: `fn(params, batch, *rest)` returns the loss of one replica's part of the batch. Under
            plain `jit` the batch is split along its first axis. The other arguments are shared,
            and a typed PRNG key among them has the replica's index folded in.
        axis_name: The replica axis, or a tuple of axes. With None, this is `jax.value_and_grad`.
        codec: `Cast`, `Quantize` from 3 bits up, a codec of your own, a rule `(path, leaf) ->
            codec`, or None to send everything exactly. For a coarser codec, use `all_reduce`.
        has_aux: `fn` returns `(loss, aux)`. Per-example arrays in aux are joined, other floats are
            averaged as the loss is, an integer that depends on the batch is summed, and any other
            passes through.
        weight: `weight(batch)` is a replica's share, such as its token count. The loss and the
            gradient are then weighted means.
        weights: The codec or the rule for gathering sharded parameters. None is exact.
        per_layer: `per_layer(path)` names the leaves that stay sharded until `fn` calls `gather`
            on one layer's slice of them.
        min_size: Leaves, or a layer's slices, of fewer values are sent exactly.
        param_specs: The parameters' PartitionSpecs or shardings, if they are sharded over Auto mesh
            axes or over a bound one. With Explicit axes, the types say it.

    Examples:
        >>> grad_fn = gx.synced_value_and_grad(lambda w, x: jnp.mean(w * x), "data", gx.Quantize(4))
        >>> replicas = jax.vmap(grad_fn, in_axes=(None, 0), axis_name="data")
        >>> loss, grads = replicas(2.0, jnp.array([[1.0], [3.0]]))
        >>> loss.tolist(), grads.tolist()
        ([4.0, 4.0], [2.0, 2.0])
    """
    owner = gradients.checked_label("synced_value_and_grad", fn, axis_name)
    for name, given in {"weight": weight, "per_layer": per_layer}.items():
        if given is not None and not callable(given):
            hint = " The codec for sharded parameters is `weights`." * (name == "weight")
            raise TypeError(f"{owner}: {name} must be a function, but it is {given!r}.{hint}")
    exchange = Exchange(
        axis_name,
        _settings(owner, "codec", codec, min_size),
        _settings(owner, "weights", weights, min_size),
    )
    if axis_name is None:
        return jax.value_and_grad(fn, has_aux=has_aux)
    step = _Step(owner, fn, has_aux, exchange, weight, per_layer or (lambda path: False))

    def run(specs: Any, params: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
        axis, structure = axes.find(axis_name, owner), jax.tree.structure(params)
        arrays = [jnp.asarray(x) for x in jax.tree.leaves(params)]
        served = list(map(exchange.unmixed, specs.each))
        on_replica = functools.partial(step.run, structure, served)
        gradients.check_batch(owner, axis, args)
        if axis.bound:
            value, examples, grads = on_replica(arrays, args[0], args[1:], kwargs)
        else:
            arrays = list(map(shards.placed, arrays, served))
            replica_specs = [shards.only(spec, axis.names) for spec in specs.each]
            given, shared, split = (arrays, args[0], args[1:], kwargs), P(), P(axis_name)
            value, examples, grads = constraints.map_model(
                owner,
                on_replica,
                axis,
                given,
                (replica_specs, split, shared, shared),
                (shared, split, replica_specs),
            )
            grads = list(map(shards.placed, grads, specs.each))
        loss, aux = examples.into(value)
        return (loss, aux) if has_aux else loss, structure.unflatten(grads)

    jitted = jit_arrays(run)

    @functools.wraps(fn)
    def value_and_gradients(params: Any, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        with _mesh_of((params, args), axis_name):
            axis = axes.find(axis_name, owner)
            kept = axis.names if axis.bound else ()
            specs = shards.specs_of(owner, params, param_specs, kept=kept, concrete=True)
            return jitted(_Specs(tuple(specs)), params, args, kwargs)

    return value_and_gradients


@dataclasses.dataclass(frozen=True)
class _Specs:
    """Each leaf's spec, as one static argument."""

    each: tuple[P, ...]


def _mesh_of(tree: Any, axis_name: AxisName) -> contextlib.AbstractContextManager[Any]:
    """Returns a context that sets the mesh of the arrays in `tree`, if the caller has set none.

    A trainer that gives `jit` its shardings need not have called `jax.set_mesh`.
    """
    if jax.sharding.get_abstract_mesh().empty and axes.look_up(axis_name) is None:
        for x in jax.tree.leaves(tree):
            if isinstance(x, jax.Array) and not (mesh := jax.typeof(x).sharding.mesh).empty:
                return jax.sharding.use_abstract_mesh(mesh)
    return contextlib.nullcontext()


def _settings(owner: str, role: str, codec: CodecOrRule, min_size: int) -> Settings:
    """Returns the settings for the argument named `role`, which is "codec" or "weights".

    They refuse codecs that need error feedback, and round gradients without bias.
    """
    settings = Settings.checked(owner, codec, False, min_size, 0)

    def allowed(chosen: BaseCodec, what: str) -> BaseCodec:
        unbiased = chosen.unbiased()
        if unbiased is None:
            raise ValueError(
                f"{owner}: {what} is {chosen!r}, which is too coarse without error feedback. Use "
                "Cast, or Quantize from 3 bits up. For coarser ones, use gradopt_jax.all_reduce."
            )
        # Parameters are rounded as the user chose: the nearest level errs least.
        return unbiased if role == "codec" else chosen

    if isinstance(codec, BaseCodec):
        allowed(codec, role)

    def rule(path: str, like: jax.ShapeDtypeStruct) -> BaseCodec:
        return allowed(settings.rule(path, like), f'{role} for "{path}"')

    return dataclasses.replace(settings, rule=rule)


@dataclasses.dataclass(frozen=True)
class _Step:
    """The loss and the gradient, as one replica computes them."""

    owner: str
    fn: Callable[..., Any]
    has_aux: bool
    exchange: Exchange
    weight: Callable[[Any], Any] | None
    per_layer: Callable[[str], bool]

    def run(
        self, structure: Any, specs: Sequence[P], arrays: Any, batch: Any, rest: Any, kwargs: Any
    ) -> tuple[Any, auxiliary.Examples, list[jax.Array]]:
        exchange, wire = self.exchange, Wire(axes.find(self.exchange.axis_name, self.owner))
        places, layered = self._places(wire.axis, structure.unflatten(arrays), specs)
        at_once = [i for i, place in enumerate(layered) if place is None]
        weight, own_keys = (
            self._relative_weight(wire, batch),
            gradients.with_own_keys(wire.axis, (rest, kwargs)),
        )

        def exchanged(method: Any, arrays: list[Any], *args: Any) -> list[Any]:
            """Applies a method of `Exchange` to the arrays that do not go layer by layer."""
            new = method([places[i] for i in at_once], [arrays[i] for i in at_once], *args)
            by_number = dict(zip(at_once, new, strict=True))
            return [by_number.get(i, x) for i, x in enumerate(arrays)]

        def value(arrays: list[Any], batch: Any, shared: Any) -> tuple[Any, Any]:
            found = self.fn(structure.unflatten(arrays), batch, *shared[0], **shared[1])
            return gradients.loss_and_aux(self.owner, found, self.has_aux)

        def own_value(arrays: list[Any]) -> tuple[Any, Any]:
            model = functools.partial(value, batch=batch, shared=own_keys)
            return layers.on_shards(model, exchange, layered, arrays, weight)

        check_sizes(
            self.owner,
            {
                x.path: x.whole
                for x, y in zip(places, layered, strict=True)
                if not (y or any(x.spec))
            },
        )
        arrays = wire.axis.varying(exchanged(exchange.whole, arrays))
        found, grads = jax.value_and_grad(own_value, has_aux=True)(arrays)
        grads = exchanged(exchange.reduce, grads, weight, stateless.fingerprint(found[0]))
        types, probed = (
            layers.whole_types(exchange, layered, arrays),
            functools.partial(value, shared=(rest, kwargs)),
        )
        return *auxiliary.combine(self.owner, wire, found, weight, probed, types, batch), grads

    def _places(
        self, axis: axes.Axis, params: Any, specs: Sequence[P]
    ) -> tuple[list[Place], list[Any]]:
        """Returns each leaf's place, and a copy with None unless the leaf goes layer by layer."""
        places, layered = [], []
        for (path, x), spec in zip(boxes.leaves_with_path(params), specs, strict=True):
            whole = jax.ShapeDtypeStruct(self.exchange.whole_shape(x.shape, spec), x.dtype)
            place = Place(path_name(path), whole, spec)
            places.append(place)
            # A checked region cannot type a gradient that is agreed on inside the backward pass.
            can_layer = not axis.checked or len(self.exchange.sharded_over(spec)) == len(axis.names)
            layered.append(place if can_layer and x.size and self.per_layer(place.path) else None)
        return places, layered

    def _relative_weight(self, wire: Wire, batch: Any) -> jax.Array | None:
        if self.weight is None:
            return None
        own = jnp.asarray(self.weight(batch), jnp.float32)
        if own.size != 1:
            raise ValueError(
                f"{self.owner}: weight(batch) must be one number, such as a count of tokens, but "
                f"it has shape {own.shape}. Add it up."
            )
        return relative(wire.all_gather(own.reshape(())), mean=True)[wire.axis.index()]
