"""`pack_state` and `unpack_state`: between a plain chain's state and that of a low-bit one."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from gradopt_jax.backend import boxes, host
from gradopt_jax.backend.tracing import with_default_promotion
from gradopt_jax.checks.shapes import path_name
from gradopt_jax.chunking import low_bit
from gradopt_jax.chunking.low_bit import BLOCK, Kind, Packed, is_packed
from gradopt_jax.chunking.runner import ChunkedState
from gradopt_jax.mesh import shards, stacking


def pack_state(state: optax.OptState, like: optax.OptState) -> optax.OptState:
    """Converts the state of a plain chain to that of the same chain with `chunked` in it.

    Use it to switch to low-bit state in the middle of a run. Outside `jit`, each leaf passes
    through the host, so `state` may lie on another mesh than `like`.

    Args:
        state: The plain state.
        like: `tx.init(params)` of the low-bit chain, or its `jax.eval_shape`. The result takes its
            structure and its shardings. Where it has none, those of `state` are kept.

    Returns:
        A state like `like`, with the values of `state`, rounded wherever `like` has few bits.

    Examples:
        >>> params, adam = jnp.ones((64, 64)), optax.adam(1e-3)
        >>> _, plain = adam.update(params, adam.init(params))
        >>> state = gx.pack_state(plain, gx.chunked(adam, state_bits=8).init(params))
        >>> round(float(gx.unpack_state(state, params)[0].mu.mean()), 4)
        0.1
    """
    wanted = boxes.leaves_with_path(_without_chunked(like), is_leaf=is_packed)
    given = boxes.leaves_with_path(state, is_leaf=is_packed)
    names = [[path_name(path) for path, _ in each] for each in (given, wanted)]
    if len(given) != len(wanted) or any(is_packed(x) for _, x in given):
        odd = next((a for a, b in zip(*names, strict=False) if a != b), "its end")
        raise ValueError(
            f'pack_state: `state` and `like` differ from "{odd}" on. `state` must be that of the '
            "same chain without `chunked`. If it has low-bit state, call unpack_state first."
        )
    plain = [x for (_, x), (_, y) in zip(given, wanted, strict=True) if is_packed(y)]
    others = (None if i is None else plain[i] for i in divisors(like))
    new = (
        _like(name, x, y, next(others) if is_packed(y) else None)
        for name, (_, x), (_, y) in zip(names[0], given, wanted, strict=True)
    )
    is_chunked = _recogniser(like)

    def stops(node: Any) -> bool:
        return is_chunked(node) or is_packed(node)

    def filled(node: Any) -> Any:
        if not is_chunked(node):
            return next(new)
        # The step count of `chunked` only seeds the rounding, so it can start again at zero.
        step = jax.tree.map(lambda x: placed(np.zeros(x.shape, x.dtype), x), fields(node)["step"])
        inner = jax.tree.map(filled, fields(node)["inner_state"], is_leaf=stops)
        return boxes.in_container_of(node, ChunkedState(step, inner))

    return jax.tree.map(filled, like, is_leaf=stops)


def unpack_state(state: optax.OptState, params: optax.Params) -> optax.OptState:
    """Converts the state of a chain with `chunked` in it to that of the same chain without.

    Use it to export a state, or with `pack_state` to move it to another mesh.

    Args:
        state: Any pytree that holds optimizer states.
        params: The parameters, or their `jax.ShapeDtypeStruct`s.

    Returns:
        The plain state, all of it on the device. Low-bit leaves come back as float32, sharded like
        their parameters.

    Examples:
        >>> params = jnp.ones((64, 64))
        >>> state = gx.chunked(optax.adam(1e-3), state_bits=8).init(params)
        >>> mu = gx.unpack_state(state, params)[0].mu
        >>> mu.shape, mu.dtype.name
        ((64, 64), 'float32')
    """
    all_packed = records(state)
    others = (None if i is None else all_packed[i] for i in divisors(state))
    state = _without_chunked(state)
    owners = {path_name(path): x for path, x in boxes.leaves_with_path(params)}

    def unpack_leaf(path: boxes.Path, x: Any) -> Any:
        if not is_packed(x):
            return host.fetched(x)
        x = boxes.as_record(Packed, x)
        low_bit.check_current("unpack_state", path_name(path), x)
        endings = [name for i in range(len(path) + 1) if (name := path_name(path[i:])) in owners]
        owner = owners[endings[0]] if endings else np.zeros(0)
        lead = x.headers.shape[: max(x.headers.ndim - 1 - owner.ndim, 0)]
        shape = (*lead, *owner.shape)
        check_fit("unpack_state", path_name(path), shape, x)
        values = run_anywhere(unpacked, (x, next(others)), shape=shape)
        return placed(values, None if lead else owner)

    leaves = boxes.leaves_with_path(state, is_leaf=is_packed)
    return jax.tree.structure(state, is_packed).unflatten(unpack_leaf(*x) for x in leaves)


def records(state: optax.OptState) -> list[Packed]:
    """Returns the low-bit arrays in `state`."""
    nodes = boxes.leaves_with_path(state, is_leaf=is_packed)
    return [boxes.as_record(Packed, x) for _, x in nodes if is_packed(x)]


def divisors(state: optax.OptState) -> list[int | None]:
    """Returns for each of the `records` the number of the one that it is stored relative to."""
    nodes = boxes.leaves_with_path(state, is_leaf=is_packed)
    paths = [boxes.names(path) for path, x in nodes if is_packed(x)]
    return low_bit.divisors(paths, list(map(low_bit.is_signed, records(state))))


def map_records(
    fn: Callable[..., Any], state: optax.OptState, others: Callable[..., Any] = lambda _, x: x
) -> optax.OptState:
    """Maps `fn(names, record, its divisor)` over the low-bit arrays, and `others(names, array)`."""
    found = records(state)
    beside = (None if i is None else found[i] for i in divisors(state))

    def one(path: boxes.Path, x: Any) -> Any:
        if not is_packed(x):
            return others(boxes.names(path), x)
        record = fn(boxes.names(path), boxes.as_record(Packed, x), next(beside))
        return boxes.in_container_of(x, record)

    leaves = boxes.leaves_with_path(state, is_leaf=is_packed)
    return jax.tree.structure(state, is_packed).unflatten(one(*x) for x in leaves)


def fields(node: Any) -> Mapping[str, Any]:
    """Reads the fields of a NamedTuple, or of the mapping that a checkpoint or Flax made of it."""
    return node if isinstance(node, Mapping) else getattr(node, "_asdict", dict)()


def _is_unit(node: Any) -> bool:
    return set(fields(node)) == set(ChunkedState._fields) or is_packed(node)


def _holds_packed(tree: Any) -> bool:
    """Returns whether `tree` has low-bit leaves outside all nodes with `ChunkedState`'s fields."""
    return any(map(is_packed, jax.tree.leaves(tree, _is_unit)))


def _recogniser(state: optax.OptState) -> Callable[[Any], bool]:
    """Returns a test for the `ChunkedState`s in `state`. Optax's conditional states look alike.

    A mapping has lost its type, so it is known by its low-bit leaves, if `state` has any.
    """
    has_bits = any(map(is_packed, jax.tree.leaves(state, is_packed)))

    def is_chunked(node: Any) -> bool:
        if not isinstance(node, Mapping) or set(node) != set(ChunkedState._fields):
            return isinstance(node, ChunkedState)
        return not has_bits or _holds_packed(node["inner_state"])

    return is_chunked


def _without_chunked(state: optax.OptState) -> optax.OptState:
    """Replaces each `ChunkedState` in `state` by its inner state."""
    is_chunked = _recogniser(state)

    def opened(node: Any) -> Any:
        if not is_chunked(node):
            return node
        return jax.tree.map(opened, fields(node)["inner_state"], is_leaf=is_chunked)

    return jax.tree.map(opened, state, is_leaf=is_chunked)


def _like(name: str, x: Any, like: Any, divisor: Any) -> Any:
    """Converts the plain leaf `x` to the form of `like`: its packing or dtype, and its sharding."""
    if is_packed(like):
        record = boxes.as_record(Packed, like)
        check_fit("pack_state", name, x.shape, record)
        grid = record.headers.shape[:-1]
        parts = run_anywhere(packed, (x, divisor), grid=grid, **coding(record))
        return boxes.in_container_of(
            like, jax.tree.map(lambda a, b: placed(a, b, x, grid), parts, record)
        )
    if jnp.shape(x) != like.shape:
        raise ValueError(
            f'pack_state: "{name}" has shape {jnp.shape(x)} in `state`, and {like.shape} in `like`.'
        )
    return placed(x if jnp.result_type(x) == like.dtype else jnp.asarray(x, like.dtype), like)


def check_fit(owner: str, name: str, shape: tuple[int, ...], x: Packed) -> None:
    *grid, blocks = x.headers.shape
    is_even = len(grid) == len(shape) and not np.any(np.mod(shape, grid))
    if not is_even or -(-math.prod(shape) // math.prod(grid) // BLOCK) != blocks:
        raise ValueError(
            f'{owner}: the low-bit state "{name}" is not that of an array of shape {shape}. Both '
            "arguments must be for the same parameters. Take a state of `sharded` out of that "
            "first, with gradopt_jax.hand_over(state, inner.init(params))."
        )


def coding(like: Packed) -> dict[str, Any]:
    """Returns the arguments with which `packed` gives levels like these."""
    return {"bits": low_bit.bits_of(like), "signed": low_bit.is_signed(like)}


def packed(x: jax.Array, divisor: Any, grid: tuple[int, ...], bits: int, signed: bool) -> Packed:
    """Returns a whole array in the stored form for a grid of shards, at the nearest levels.

    The optimizer is not known here, so `x` is taken for a first moment, and `divisor` for a second.
    """

    def rows(x: jax.Array) -> jax.Array:
        by_shard = jax.vmap(lambda shard: low_bit.blocks(shard.ravel()))(shards.stacked(x, grid))
        return by_shard.reshape(-1, BLOCK)

    kinds = [Kind(signed)] if divisor is None else [Kind(True, 1, 1), Kind()]
    values = low_bit.prepared(jax.tree.leaves(jax.tree.map(rows, (x, divisor))), kinds)
    found = low_bit.pack(low_bit.quantize(values[:1], kinds[:1], bits, None)[0], bits)
    return Packed(
        found.headers.reshape(*grid, -1), found.levels.reshape(*grid, -1, BLOCK * bits // 8)
    )


def unpacked(x: Packed, divisor: Packed | None, shape: tuple[int, ...]) -> jax.Array:
    """Undoes `packed`."""
    return from_blocks(low_bit.values(x, divisor), x.headers.shape[:-1], shape)


def from_blocks(values: jax.Array, grid: tuple[int, ...], shape: tuple[int, ...]) -> jax.Array:
    """Returns the array of this shape, given the blocks of each of its shards in turn."""
    own = [size // count for size, count in zip(shape, grid, strict=True)]
    return shards.joined(
        values.reshape(math.prod(grid), -1)[:, : math.prod(own)].reshape(-1, *own), grid
    )


def padded_shape(x: Packed) -> tuple[int, ...]:
    """Returns a shape that `x` could have been packed from, for when the real one is not known."""
    *grid, blocks = x.headers.shape
    return (*grid[:-1], grid[-1] * blocks * BLOCK)


@with_default_promotion
def run_anywhere(fn: Callable[..., Any], arrays: tuple[Any, ...], **static: Any) -> Any:
    """Returns `fn(*arrays, **static)`, whatever mesh and memory the arrays lie in.

    Concrete arrays pass through the host, and the result is on the host. Under a trace with
    Explicit mesh axes, `fn` runs with Auto axes and its result is replicated.
    """
    if not any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(arrays)):
        with jax.set_mesh(None):
            jitted = jax.jit(fn, static_argnames=tuple(static))
            return jax.device_get(jitted(*jax.tree.map(stacking.on_host, arrays), **static))
    fn, arrays = functools.partial(fn, **static), host.fetched(arrays)
    if not jax.sharding.get_abstract_mesh().explicit_axes:
        return fn(*arrays)
    return jax.sharding.auto_axes(fn, out_sharding=jax.P())(*arrays)


def placed(x: Any, like: Any, source: Any = None, grid: tuple[int, ...] = ()) -> Any:
    """Returns `x` with the sharding of `like`.

    If `like` is not sharded, but `x` was packed for a `grid` of several shards, `x` takes the
    sharding of `source`, the array that it was packed from.
    """
    if isinstance(x, jax.core.Tracer):
        spec = shards.placement(like)
        x = shards.placed(host.fetched(x), spec) if any(spec) else x
        return host.sent(x) if host.holds(like) else x
    sharding = None if isinstance(like, jax.core.Tracer) else getattr(like, "sharding", None)
    if not any(getattr(sharding, "spec", ())) and math.prod(grid) > 1:
        sharding = getattr(source, "sharding", sharding)
    if isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh):
        sharding = sharding.spec  # type: ignore[union-attr]
    return jax.device_put(x, sharding)
