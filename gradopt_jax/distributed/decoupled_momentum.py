"""`decoupled_momentum`: replicas keep their own momentum, and share its strongest frequencies."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.sharding import PartitionSpec as P

from gradopt_jax.checks import shapes
from gradopt_jax.checks.arguments import check_setting, check_static_count
from gradopt_jax.codecs import floats, sparse, trees
from gradopt_jax.codecs.base import Payload, nbytes
from gradopt_jax.codecs.identity import Identity
from gradopt_jax.compression import feedback
from gradopt_jax.compression.batches import Batches
from gradopt_jax.distributed.wire import Wire
from gradopt_jax.mesh import axes, inputs, layout
from gradopt_jax.mesh.axes import Axis, AxisName
from gradopt_jax.stats import norms
from gradopt_jax.stats.totals import CompressionTotals, DistributedTotals


class DecoupledMomentumState(NamedTuple):
    per_replica_state: Any
    compression_totals: CompressionTotals
    distributed_totals: DistributedTotals


def decoupled_momentum(
    axis_name: AxisName, *, decay: float | jax.Array = 0.999, k: int = 32, tile: int = 64
) -> optax.GradientTransformationExtraArgs:
    """DeMo (Peng, Quesnelle and Kingma, 2024): a direction, to chain with a learning rate.

    Each replica adds its gradient to its own momentum, sends the `k` largest cosine coefficients
    of each tile, and takes them out of the momentum. Each coefficient is averaged over the
    replicas that sent it, and the output is the sign of the result. It takes the place of both
    `all_reduce` and Adam. A NaN or an inf makes its leaf non-finite on all replicas, and leaves
    every momentum as it was.

    For `optax.inject_hyperparams`, pass `static_args=("k", "tile")`.

    Args:
        axis_name: The replica axis. With None there is one replica.
        decay: What the momentum is multiplied by on each step.
        k: How many coefficients of a tile are sent.
        tile: The longest side of a tile. A leaf is the matrix `[all other axes, last axis]`.

    Examples:
        >>> tx = optax.chain(gx.decoupled_momentum("data"), optax.scale_by_learning_rate(0.5))
        >>> def reduce(grads):
        ...     return tx.update(grads, tx.init(grads))[0]
        >>> jax.vmap(reduce, axis_name="data")(jnp.array([[3.0, 1.0], [-1.0, -2.0]])).tolist()
        [[-0.5, 0.5], [-0.5, 0.5]]
    """
    axes.check_axis_name("decoupled_momentum", axis_name)
    owner = axes.label("decoupled_momentum", axis_name)
    check_setting(owner, "decay", decay, "from 0 to 1", lambda x: 0 <= x <= 1)
    check_static_count(owner, "k", k, 1)
    check_static_count(owner, "tile", tile, 1)

    def init(params: optax.Params) -> DecoupledMomentumState:
        likes = [feedback.wide_like(x.like) if x.is_numeric else None for x in _describe(params)]
        momentum = functools.partial(feedback.zeros, likes, jax.tree.structure(params))
        return DecoupledMomentumState(
            layout.init_per_replica(momentum, axis_name),
            CompressionTotals.cleared(),
            DistributedTotals.cleared(),
        )

    step = functools.partial(_step, owner, decay, k, tile)

    def one(gradients: Any, state: DecoupledMomentumState) -> tuple[Any, DecoupledMomentumState]:
        return step(axes.find(axis_name, owner), layout.drop_replica_axis(gradients), state)

    def update(
        gradients: Any, state: DecoupledMomentumState, params: optax.Params = None, **_: Any
    ) -> tuple[optax.Updates, DecoupledMomentumState]:
        axis = axes.find_or_alone(axis_name, owner)
        inputs.check_unsharded(owner, axis, gradients)
        inputs.check_reducible(owner, gradients)
        inputs.check_gradients(owner, axis, gradients, params)
        layout.check_replica_count(state.per_replica_state, axis, owner)
        if axis.bound:
            return step(axis, gradients, state)
        specs = layout.state_specs(state, axis_name)
        return layout.map_replicas(
            one, axis, (gradients, state), (P(axis_name), specs), (P(), specs)
        )

    return optax.GradientTransformationExtraArgs(init, update)


def _describe(tree: Any) -> list[trees.Leaf]:
    return trees.describe(tree, lambda path, like: Identity())


class _Tiles:
    """The orthonormal DCT-II of a leaf's tiles, which are as even as possible and zero-padded."""

    def __init__(self, like: jax.ShapeDtypeStruct, tile: int, k: int) -> None:
        self.like = floats.widened(like)
        self.matrix = math.prod(self.like.shape[:-1]), math.prod(self.like.shape[-1:])
        self.counts = [-(-size // tile) for size in self.matrix]
        self.sides = [-(-size // n) for size, n in zip(self.matrix, self.counts, strict=True)]
        shape = math.prod(self.counts), math.prod(self.sides)
        self.rows, self.k = jax.ShapeDtypeStruct(shape, self.like.dtype), min(k, shape[1])

    def _apply(self, formula: str, x: jax.Array) -> jax.Array:
        bases = [_cosines(side).astype(x.dtype) for side in self.sides]
        return jnp.einsum(formula, x, *bases, precision=lax.Precision.HIGHEST)

    def forward(self, x: jax.Array) -> jax.Array:
        (down, across), (height, width) = self.counts, self.sides
        padding = (0, down * height - self.matrix[0]), (0, across * width - self.matrix[1])
        tiles = jnp.pad(x.reshape(self.matrix), padding).reshape(down, height, across, width)
        return self._apply("aibj,ui,vj->abuv", tiles).reshape(self.rows.shape)

    def inverse(self, rows: jax.Array) -> jax.Array:
        tiles = self._apply("abuv,ui,vj->aibj", rows.reshape(*self.counts, *self.sides))
        padded = tiles.reshape(self.counts[0] * self.sides[0], -1)
        return padded[: self.matrix[0], : self.matrix[1]].reshape(self.like.shape)

    def split(self, momentum: jax.Array) -> tuple[Payload, jax.Array, jax.Array]:
        """What to send, what stays, and the `norms.squares` of the whole and of what stays."""
        payload = sparse.encode_largest(self.forward(momentum), self.k, Identity(), None)
        rest = momentum - self.inverse(self._decode(payload))
        return payload, rest, jnp.stack([norms.squares(x) for x in (momentum, rest, rest)])

    def _decode(self, payload: Payload) -> jax.Array:
        return sparse.decode_largest(payload, self.k, Identity(), self.rows)

    def direction(self, payloads: Payload) -> jax.Array:
        """The sign of the replicas' coefficients, each averaged over those that sent it."""

        def add(sums: jax.Array, payload: Payload) -> tuple[jax.Array, None]:
            rows = self._decode(payload)
            return sums + jnp.stack([rows, (rows != 0).astype(rows.dtype)]), None

        first, _ = add(jnp.zeros((), self.like.dtype), jax.tree.map(lambda x: x[0], payloads))
        (total, senders), _ = lax.scan(add, first, jax.tree.map(lambda x: x[1:], payloads))
        return jnp.sign(self.inverse(total / jnp.maximum(senders, 1)))


def _cosines(size: int) -> np.ndarray:
    frequency, place = np.ogrid[:size, :size]
    weight = np.sqrt(np.where(frequency == 0, 1, 2) / size)
    return weight * np.cos(np.pi * frequency * (place + 0.5) / size)


def _step(
    owner: str,
    decay: float | jax.Array,
    k: int,
    tile: int,
    axis: Axis,
    gradients: Any,
    state: DecoupledMomentumState,
) -> tuple[optax.Updates, DecoupledMomentumState]:
    leaves, wire = _describe(gradients), Wire(axis)
    arrays, structure = jax.tree.flatten(gradients)
    stored = shapes.entries_for(owner, gradients, layout.drop_replica_axis(state.per_replica_state))
    momenta = [
        None if old is None else decay * floats.widen(old) + floats.widen(g)
        for old, g in zip(stored, arrays, strict=True)
    ]
    batches = Batches(leaves)
    tiles = [_Tiles(leaf.like, tile, k) for leaf in batches.leaves]
    parts = [jax.vmap(t.split)(x) for t, x in zip(tiles, batches.stack(momenta), strict=True)]
    faults = [~norms.is_finite(squares[:, 0]) for _, _, squares in parts]
    payloads = [payload for payload, _, _ in parts]
    squares = sum((each.sum(0) for _, _, each in parts), jnp.zeros((3, 2), jnp.float32))
    arrived, faults, squares = wire.all_gather(
        (payloads, jax.tree.map(jnp.uint32, faults), squares)
    )
    directions = [
        jax.vmap(floats.nan_unless)(fault.sum(0) == 0, jax.vmap(t.direction, in_axes=1)(each))
        for t, each, fault in zip(tiles, arrived, faults, strict=True)
    ]
    updates = [
        trees.no_update(leaf) if x is None else floats.narrow(x, leaf.like)
        for leaf, x in zip(leaves, batches.unstack(directions, [None] * len(leaves)), strict=True)
    ]
    finite = norms.is_finite(squares.sum(0)[0])
    kept = feedback.commit(finite, stored, batches.unstack([rest for _, rest, _ in parts], stored))
    original = nbytes([leaf.like for leaf in leaves if leaf.is_numeric])
    return structure.unflatten(updates), DecoupledMomentumState(
        layout.add_replica_axis(structure.unflatten(kept)),
        state.compression_totals.with_sizes(original, nbytes(payloads)).with_error(
            squares.sum(0), finite
        ),
        state.distributed_totals.with_sync(finite).with_traffic(
            wire.collectives, wire.sent_bytes()
        ),
    )
