"""How long does a step with a sharded optimizer take on a real link, beside PyTorch's?"""

from typing import Any

import jax
import optax
from harness import scanned
from tables import one_sync
from tables.sharded_link import EXAMPLES, LAYERS, WIDTH, main, timed_in_torch

import gradopt_jax as gx

METHOD = f"""\
A step for {LAYERS} rematerialised MLP layers of width {WIDTH} (13M parameters) and a batch of
{EXAMPLES}, with a global clip, between two processes over gloo, a core each. Both directions share
the link. MB is counted on the interface. Medians of 5 to 15 steps. PyTorch's Muon multiplies in
bfloat16, and Optax's in float32. {{machine}}.
"""
MUON = optax.chain(
    optax.clip_by_global_norm(1.0),
    optax.contrib.muon(
        1e-3, muon_weight_dimension_numbers=optax.contrib.MuonDimensionNumbers(-2, -1)
    ),
)
TORCH = {f"{x}, PyTorch's ZeRO": x for x in ("AdamW", "Muon")}


def methods() -> dict[str, scanned.Method]:
    found, whole, codec = {}, scanned.REPLICATED, gx.Quantize(4)
    plain, synced = jax.value_and_grad(scanned.loss), gx.synced_value_and_grad
    for name, tx in {"AdamW": scanned.ADAMW, "Muon": MUON}.items():
        exact, rounded = synced(scanned.loss, "data"), synced(scanned.loss, "data", codec)
        found[name] = scanned.Method(whole, plain, tx)
        found[f"{name}, sharded"] = scanned.Method(whole, exact, gx.sharded(tx, "data"))
        found[f"{name}, 4 bits"] = scanned.Method(whole, rounded, tx)
        sharded = gx.sharded(tx, "data", codec)
        found[f"{name}, sharded, 4 bits"] = scanned.Method(whole, rounded, sharded)
    by_layer = gx.sharded(MUON, "data", codec, stacked=1)
    return found | {"Muon, sharded, 4 bits, stacked": scanned.Method(whole, rounded, by_layer)}


def torch_worker(names: list[str]) -> dict[str, Any]:
    import torch
    from torch.distributed.optim import ZeroRedundancyOptimizer

    barrier, batch = one_sync.join_torch(), torch.randn(EXAMPLES // 2, WIDTH)

    def timed(name: str) -> dict[str, float]:
        model = torch.nn.parallel.DistributedDataParallel(scanned.in_torch(LAYERS, WIDTH))
        options = {"fused": True} if name == "AdamW" else {}
        kind = getattr(torch.optim, name)
        optimizer = ZeroRedundancyOptimizer(model.parameters(), kind, lr=1e-3, **options)
        return timed_in_torch(model, optimizer, batch, barrier)

    return {name: timed(TORCH[name]) for name in names}


if __name__ == "__main__":
    main(__file__, __doc__, METHOD, methods(), (TORCH, torch_worker))
