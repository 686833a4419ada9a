"""What does a sharded optimizer send, hold and compute, beside XLA's own ZeRO-1?"""

import argparse
import sys
import time
from typing import Any

from harness import compilers
from tables.layouts import SIZES

METHOD = """\
Compiled, not run: steps of a Llama of 1.16B parameters on 2 hosts of 4 H100s, with 20 scanned,
checkpointed layers and 8 sequences of 2,048 tokens. Parameters and state are float32 and donated.
The activations, and with them the gradients that XLA sends, have the dtype of the row. MB are one
device's, but "host" is what one host sends to the other.
"""


def llama(sizes: dict[str, int], dtype: Any) -> tuple[Any, Any]:
    from harness.sharded_models import Layout, Llama

    model = Llama(Layout(sizes), **SIZES, layers=20, hidden=5632, dtype=dtype)
    return model, model.on.mesh(compilers.devices(2))


def compiled_step(tx: Any, dtype: Any, grad_fn: Any = None, by_xla: bool = False) -> Any:
    """With `by_xla`, the plain optimizer's state is sharded as that of `sharded` would be."""
    import jax
    from harness import scanned

    import gradopt_jax as gx

    model, mesh = llama({"data": 8}, dtype)
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        shapes, (batch, batch_spec) = model.shapes(), model.batch()
        state = jax.eval_shape(tx.init, shapes)
        specs = gx.state_specs(state, "data")
        if by_xla:
            specs = gx.state_specs(jax.eval_shape(gx.sharded(tx, "data").init, shapes), "data")[1]
        trees = shapes, state, jax.eval_shape(lambda: batch)
        arguments = compilers.placed(mesh, trees, (jax.P(), specs, batch_spec))
        method = scanned.Method(jax.P(), (grad_fn or jax.value_and_grad)(model.loss), tx)
        return jax.jit(method.step, donate_argnums=(0, 1)).lower(*arguments).compile()


def steps() -> None:
    import jax.numpy as jnp
    from harness.scanned import ADAMW

    import gradopt_jax as gx
    from gradopt_jax.reports.audit import audit_compiled

    def ours(codec: Any, local: int, has_call: bool = True) -> dict[str, Any]:
        tx = gx.sharded(ADAMW, "data", codec, local_replicas=local)
        call = lambda x: gx.synced_value_and_grad(x, "data", codec, local_replicas=local)  # noqa: E731
        return {"tx": tx, "grad_fn": call if has_call else None}

    rows = {
        "XLA's ZeRO-1": {"tx": ADAMW, "by_xla": True},
        "jax.grad, 4-bit updates": ours(gx.Quantize(4), 1, has_call=False),
        "both in 4 bits": ours(gx.Quantize(4), 1),
        "both in 4 bits, two levels": ours(gx.Quantize(4), 4),
    }
    print(f"{'':<40}{'sent MB':>10}{'fewer':>8}{'host MB':>10}{'peak MB':>10}{'CPU s':>8}")
    for dtype in jnp.float32, jnp.bfloat16:
        plain = None
        for name, row in rows.items():
            start = time.process_time()
            report = audit_compiled(compiled_step(dtype=dtype, **row), host_size=4)
            plain = plain or report.bytes_sent
            sent = f"{report.bytes_sent / 1e6:>10,.0f}{plain / report.bytes_sent:>7.2f}×"
            sizes = f"{report.host_bytes_sent / 1e6:>10,.0f}{report.peak_bytes / 1e6:>10,.0f}"
            seconds = time.process_time() - start
            print(f"{f'{name}, {dtype.dtype}':<40}{sent}{sizes}{seconds:>8.1f}", flush=True)


def muon() -> None:
    """XLA counts the operations of a conditional's costliest branch, and a loop's body once."""
    import jax
    import jax.numpy as jnp
    import optax

    import gradopt_jax as gx
    from gradopt_jax.reports.audit import audit_compiled

    def numbers(params: Any) -> Any:
        matrices = optax.contrib.MuonDimensionNumbers(-2, -1)
        return jax.tree.map(lambda x: matrices if x.ndim == 3 else None, params)

    plain = optax.contrib.muon(1e-3, muon_weight_dimension_numbers=numbers)
    rows = {"Muon": plain, "sharded": gx.sharded(plain, "data")}
    rows["sharded, 4 bits"] = gx.sharded(plain, "data", gx.Quantize(4))
    # A GPU's products are library calls, whose operations XLA does not count.
    mesh, whole = jax.sharding.Mesh(jax.devices(), ("data",)), None
    print(
        f"\n{'an update, compiled for 8 CPU devices':<40}{'GFLOP':>10}{'share':>8}{'sent MB':>10}"
    )
    for name, tx in rows.items():
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            shapes = llama({"data": 8}, jnp.float32)[0].shapes()
            step, arguments = compilers.update(mesh, tx, shapes, stacked=False)
            program = step.lower(*arguments).compile()
        flops, sent = program.cost_analysis()["flops"], audit_compiled(program).bytes_sent
        whole = whole or flops
        print(f"{name:<40}{flops / 1e9:>10,.0f}{f'1/{whole / flops:.1f}':>8}{sent / 1e6:>10,.0f}")


def isotropic() -> None:
    import jax
    import jax.numpy as jnp
    from harness import scanned, sharded_models

    import gradopt_jax as gx
    from gradopt_jax.reports.audit import audit_compiled

    model, mesh = llama({"data": 2, "fsdp": 4}, jnp.float32)
    shaping = gx.isotropic(stacked=lambda path: path.startswith("layers"))
    settings = {"codec": gx.Quantize(2), "error_feedback": 0.6, "param_specs": model.specs()}
    print(f"\n{'a sync of the 100× recipe, on 2 × 4':<40}{'between sites':>16}{'within one':>14}")
    for name, own in {"with isotropic": shaping, "without": None}.items():
        outer = gx.outer_nesterov(1.3, 0.5, shaping=own)
        tx = gx.diloco(scanned.ADAMW, "data", sync_every=8, outer=outer, **settings)
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            step, arguments = compilers.update(mesh, tx, model.shapes(), True, True, model.specs())
            report = audit_compiled(step.lower(*arguments).compile())
        between, within = sharded_models.bytes_along(report.collectives, mesh, ["data"])
        print(f"{name:<40}{between / 1e6:>13,.0f} MB{within / 1e6:>11,.0f} MB", flush=True)


def main() -> None:
    tables = {x.__name__: x for x in (steps, muon, isotropic)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(tables)}")
    names = parser.parse_args().names
    if not compilers.target():
        print(METHOD, flush=True)
        sys.exit(compilers.run("gpu", __file__, *names))
    import jax

    jax.config.update("jax_num_cpu_devices", 8)
    for name in names or tables:
        tables[name]()


if __name__ == "__main__":
    main()
