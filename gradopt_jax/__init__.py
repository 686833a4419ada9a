"""Optax transformations that make JAX training send less, store less and show its gradients."""

import importlib as _importlib
import types as _types

from gradopt_jax import plot
from gradopt_jax.chunking.compensated import compensated
from gradopt_jax.chunking.packing import pack_state, unpack_state
from gradopt_jax.chunking.transform import chunked, num_chunks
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
from gradopt_jax.diloco.local_copies import global_params, stack_replicas
from gradopt_jax.diloco.nesterov import outer_nesterov
from gradopt_jax.diloco.transform import diloco
from gradopt_jax.gradients.stacked import value_and_grad
from gradopt_jax.gradients.synced import synced_value_and_grad
from gradopt_jax.gradients.synced_loss import synced
from gradopt_jax.mesh.state_specs import state_shardings, state_specs
from gradopt_jax.migration import migrate_state
from gradopt_jax.processing.accumulation import accumulate
from gradopt_jax.processing.controls import (
    get_parameters,
    get_strategy,
    reset_processor,
    set_parameters,
    set_strategy,
)
from gradopt_jax.processing.entries import dropout, smooth, sparsify
from gradopt_jax.processing.isotropic import isotropic
from gradopt_jax.processing.processor import processor
from gradopt_jax.processing.scaling import (
    clip_by_leaf_norm,
    clip_spikes,
    normalize,
    scale_by_mean_norm,
)
from gradopt_jax.processing.tracking import track_gradients, track_updates
from gradopt_jax.release.step import value_and_update
from gradopt_jax.replicas.all_reduce import all_reduce
from gradopt_jax.replicas.decoupled_momentum import decoupled_momentum
from gradopt_jax.replicas.exact_sum import sum_all_reduce
from gradopt_jax.replicas.hand_over import hand_over
from gradopt_jax.replicas.per_replica import per_replica
from gradopt_jax.replicas.resize import resize_state
from gradopt_jax.reports.audit import audit
from gradopt_jax.reports.chunk_size import recommend_chunk_size
from gradopt_jax.reports.faults import find_faults
from gradopt_jax.reports.forecast import forecast
from gradopt_jax.reports.tune import tune
from gradopt_jax.sharding.transform import sharded
from gradopt_jax.sites.site import Site
from gradopt_jax.stats.getters import (
    compression_stats,
    distributed_stats,
    gradient_stats,
    reset_stats,
)
from gradopt_jax.stats.metrics import metrics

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
    "Site",
    "Threshold",
    "TopK",
    "accumulate",
    "all_reduce",
    "audit",
    "chunked",
    "clip_by_leaf_norm",
    "clip_spikes",
    "compensated",
    "compress",
    "compression_stats",
    "decode",
    "decoupled_momentum",
    "diloco",
    "distributed_stats",
    "dropout",
    "encode",
    "encoder",
    "find_faults",
    "forecast",
    "get_parameters",
    "get_strategy",
    "global_params",
    "gradient_stats",
    "hand_over",
    "isotropic",
    "metrics",
    "migrate_state",
    "normalize",
    "num_chunks",
    "outer_nesterov",
    "pack_state",
    "per_replica",
    "plot",
    "processor",
    "recommend_chunk_size",
    "reset_processor",
    "reset_stats",
    "resize_state",
    "scale_by_mean_norm",
    "set_parameters",
    "set_strategy",
    "sharded",
    "smooth",
    "sparsify",
    "stack_replicas",
    "state_shardings",
    "state_specs",
    "sum_all_reduce",
    "synced",
    "synced_value_and_grad",
    "track_gradients",
    "track_updates",
    "tune",
    "unpack_state",
    "value_and_grad",
    "value_and_update",
]


def __getattr__(name: str) -> _types.ModuleType:
    """Imports `gradopt_jax.nnx` when it is first used, since that imports Flax."""
    if name == "nnx":
        return _importlib.import_module("gradopt_jax.nnx")
    raise AttributeError(f"module 'gradopt_jax' has no attribute {name!r}")
