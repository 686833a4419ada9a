"""Optax transformations that make JAX training send less and show what its gradients do."""

from gradopt_jax.codecs.base import Codec
from gradopt_jax.codecs.block_top_k import BlockTopK
from gradopt_jax.codecs.cast import Cast
from gradopt_jax.codecs.clipped import Clipped
from gradopt_jax.codecs.identity import Identity
from gradopt_jax.codecs.power_sgd import PowerSGD
from gradopt_jax.codecs.quantize import Quantize
from gradopt_jax.codecs.random_k import RandomK
from gradopt_jax.codecs.sign import Sign
from gradopt_jax.codecs.threshold import Threshold
from gradopt_jax.codecs.top_k import TopK
from gradopt_jax.codecs.trees import Compressed, decode, encode
from gradopt_jax.compression.transforms import compress, encoder
from gradopt_jax.distributed.all_reduce import all_reduce
from gradopt_jax.distributed.exact_sum import sum_all_reduce
from gradopt_jax.distributed.gradients import value_and_grad
from gradopt_jax.distributed.per_replica import per_replica
from gradopt_jax.mesh.layout import state_specs
from gradopt_jax.reports.audit import audit
from gradopt_jax.stats.getters import compression_stats, distributed_stats, metrics, reset_stats

__all__ = [
    "BlockTopK",
    "Cast",
    "Clipped",
    "Codec",
    "Compressed",
    "Identity",
    "PowerSGD",
    "Quantize",
    "RandomK",
    "Sign",
    "Threshold",
    "TopK",
    "all_reduce",
    "audit",
    "compress",
    "compression_stats",
    "decode",
    "distributed_stats",
    "encode",
    "encoder",
    "metrics",
    "per_replica",
    "reset_stats",
    "state_specs",
    "sum_all_reduce",
    "value_and_grad",
]
