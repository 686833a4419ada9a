"""What do large models send on meshes of three axes, by the program that XLA compiles?"""

import argparse
import sys
import time
import warnings
from typing import NamedTuple

from harness import compilers

METHOD = """\
Compiled, not run: a step of clipped AdamW on 2 hosts of 4 H100s, with scanned, checkpointed layers
and 8 sequences of 2,048 tokens. Parameters and state are float32 and donated. The activations, and
with them what XLA sends, have the dtype of the row. Gradients go in 4 bits. MB are one device's,
and a collective along several axes counts as one stage along each.
"""
SIZES = {"width": 2048, "heads": 16, "vocabulary": 32_000, "examples": 8, "length": 2048}


def rows() -> dict[str, tuple]:
    """Returns for each row the model's type, its sizes, the mesh and the call's arguments."""
    from harness.sharded_models import Adapted, Llama, Mixture

    import gradopt_jax as gx

    llama, experts = {"layers": 20, "hidden": 5632}, {"layers": 8, "hidden": 3072, "experts": 8}
    tensor, expert = {"data": 2, "fsdp": 2, "tensor": 2}, {"data": 2, "fsdp": 2, "expert": 2}
    in_8_bits = {"weights": gx.Quantize(8), "local_replicas": 1}
    return {
        "Llama": (Llama, llama, tensor, "data", {}),
        "Llama, with param_specs": (Llama, llama, tensor, "data", {"param_specs": True}),
        "experts": (Mixture, experts, expert, "data", {}),
        "experts, all axes": (Mixture, experts, expert, tuple(expert), in_8_bits),
        "experts, own gathers": (
            Mixture,
            experts | {"gathers": True},
            expert,
            tuple(expert),
            in_8_bits,
        ),
        "LoRA": (Adapted, llama | {"rank": 16}, {"fsdp": 8}, "fsdp", in_8_bits),
    }


class Cost(NamedTuple):
    """A step's MB on the replica axes, on the others and at its peak, and its seconds to compile.

    `summed` is the part of `replica` that XLA adds up uncompressed.
    """

    replica: float
    other: float
    peak: float
    summed: float
    seconds: float


def measured(model, grad_fn, names) -> Cost:
    import jax
    import optax
    from harness import scanned, sharded_models

    import gradopt_jax as gx
    from gradopt_jax.reports.audit import audit_compiled

    mesh, shapes, specs = model.on.mesh(compilers.devices(2)), model.shapes(), model.specs()
    tx = scanned.ADAMW
    if "adapters" in shapes:
        labels = {name: name for name in shapes}
        tx = optax.partition({"base": optax.set_to_zero(), "adapters": tx}, labels)
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        state = jax.eval_shape(tx.init, shapes)
        batch, batch_spec = model.batch()
        all_specs = specs, gx.state_specs(state, None, param_specs=specs), batch_spec
        arguments = compilers.placed(
            mesh, (shapes, state, jax.eval_shape(lambda: batch)), all_specs
        )
        step = jax.jit(scanned.Method(specs, grad_fn, tx).step, donate_argnums=(0, 1))
        start = time.process_time()
        report = audit_compiled(step.lower(*arguments).compile())
    sums = [x for x in report.collectives if x.kind in ("all-reduce", "reduce-scatter")]
    summed, _ = sharded_models.bytes_along(sums, mesh, names)
    sizes = *sharded_models.bytes_along(report.collectives, mesh, names), report.peak_bytes, summed
    return Cost(*(x / 1e6 for x in sizes), time.process_time() - start)


def row(name: str, dtype) -> tuple[int, Cost, Cost]:
    """Returns the model's number of parameters, the cost of JAX's step, and that of ours."""
    import jax
    from harness.sharded_models import Layout

    import gradopt_jax as gx

    kind, sizes, mesh, axis, settings = rows()[name]
    model, names = kind(Layout(mesh), **SIZES, **sizes, dtype=dtype), jax.tree.leaves(axis)
    if "weights" in settings or "param_specs" in settings:
        settings = settings | {"param_specs": model.specs()}
    ours = gx.synced_value_and_grad(model.loss, axis, gx.Quantize(4), **settings)
    # A leaf that went uncompressed would be named in a warning.
    with warnings.catch_warnings(action="error", category=UserWarning):
        costs = [measured(model, f, names) for f in (jax.value_and_grad(model.loss), ours)]
    return sum(x.size for x in jax.tree.leaves(model.shapes())), *costs


def table(chosen: list[str]) -> None:
    import jax
    import jax.numpy as jnp

    heads = "fewer", "replica MB", "other MB", "peak MB", "summed MB", "CPU s"
    print(f"{f'H100, JAX {jax.__version__}':<44}" + "".join(f"{x:>16}" for x in heads))
    for name in chosen or rows():
        for dtype in jnp.float32, jnp.bfloat16:
            count, plain, ours = row(name, dtype)
            cells = [f"{plain.replica / ours.replica:.2f}×"]
            cells += [f"{x:,.0f} → {y:,.0f}" for x, y in zip(plain, ours, strict=True)]
            label = f"{name}, {count / 1e9:.2f}B, {dtype.dtype}"
            print(f"{label:<44}" + "".join(f"{x:>16}" for x in cells), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="only these rows")
    names = parser.parse_args().names
    if compilers.target():
        table(names)
        return
    print(METHOD, flush=True)
    sys.exit(compilers.run("gpu", __file__, *names))


if __name__ == "__main__":
    main()
