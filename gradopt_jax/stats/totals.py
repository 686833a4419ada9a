"""The running totals inside a state. They are a stored format, and all zeros means cleared."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from gradopt_jax.stats import counter, norms


def _zero() -> jax.Array:
    return jnp.zeros((), jnp.float32)


class CompressionTotals(NamedTuple):
    updates: jax.Array
    original_bytes: jax.Array
    compressed_bytes: jax.Array
    best_ratio: jax.Array
    worst_ratio: jax.Array
    error_measured: jax.Array
    relative_error: jax.Array
    residual_norm: jax.Array

    @classmethod
    def cleared(cls) -> "CompressionTotals":
        counts = counter.words(0), counter.words(0), counter.words(0)
        return cls(*counts, _zero(), _zero(), jnp.zeros((), bool), _zero(), _zero())

    def with_sizes(self, original: int, compressed: int) -> "CompressionTotals":
        """Counts one update."""
        ratio = jnp.float32(compressed / original if original else 1)
        first = counter.to_float(self.updates) == 0
        return self._replace(
            updates=counter.add(self.updates, counter.words(1)),
            original_bytes=counter.add(self.original_bytes, counter.words(original)),
            compressed_bytes=counter.add(self.compressed_bytes, counter.words(compressed)),
            best_ratio=jnp.where(first, ratio, jnp.minimum(self.best_ratio, ratio)),
            worst_ratio=jnp.maximum(self.worst_ratio, ratio),
        )

    def with_error(self, squares: jax.Array, valid: jax.Array) -> "CompressionTotals":
        """Notes the `norms.squares` of an update's input, error and residual, if `valid`."""
        size, error, residual = (norms.norm(row).astype(jnp.float32) for row in squares)
        relative = error / jnp.where(size == 0, 1, size)
        return self._replace(
            error_measured=self.error_measured | valid,
            relative_error=jnp.where(valid, relative, self.relative_error),
            residual_norm=jnp.where(valid, residual, self.residual_norm),
        )


class DistributedTotals(NamedTuple):
    syncs: jax.Array
    collectives: jax.Array
    sent_bytes: jax.Array
    nonfinite_syncs: jax.Array
    weighted_syncs: jax.Array
    mean_imbalance: jax.Array

    @classmethod
    def cleared(cls) -> "DistributedTotals":
        words = counter.words
        return cls(words(0), words(0), words(0), words(0), words(0), _zero())

    def with_traffic(self, collectives: int, sent_bytes: jax.Array) -> "DistributedTotals":
        return self._replace(
            collectives=counter.add(self.collectives, counter.words(collectives)),
            sent_bytes=counter.add(self.sent_bytes, sent_bytes),
        )

    def with_sync(self, finite: jax.Array) -> "DistributedTotals":
        return self._replace(
            syncs=counter.add(self.syncs, counter.words(1)),
            nonfinite_syncs=counter.add(self.nonfinite_syncs, ~finite),
        )

    def with_work(self, work: jax.Array) -> "DistributedTotals":
        """Adds one sync to the mean imbalance, given each replica's work."""
        valid = jnp.isfinite(work).all() & (work.max() > 0)
        idle = 1 - work / jnp.where(valid, work.max(), 1)
        imbalance = (idle.sum() / max(work.size - 1, 1)).astype(jnp.float32)
        syncs = counter.add(self.weighted_syncs, valid)
        change = (imbalance - self.mean_imbalance) / jnp.maximum(counter.to_float(syncs), 1)
        mean = self.mean_imbalance + jnp.where(valid, change, 0)
        return self._replace(weighted_syncs=syncs, mean_imbalance=mean)
