"""`sharded`: ZeRO-1 as an Optax transformation, with compressed updates."""

import dataclasses
import functools
from typing import Any

import jax
import optax

from gradopt_jax.backend import derivatives
from gradopt_jax.backend.tracing import jit_arrays
from gradopt_jax.checks import shapes
from gradopt_jax.checks.arguments import check_transformation
from gradopt_jax.checks.shapes import Stacked
from gradopt_jax.chunking import stand_ins
from gradopt_jax.codecs.base import BaseCodec
from gradopt_jax.codecs.trees import CodecOrRule
from gradopt_jax.contract.wrapper import transformation
from gradopt_jax.mesh import axes, hosts, shards
from gradopt_jax.mesh.axes import Axis, AxisName
from gradopt_jax.mesh.shards import ParamSpecs
from gradopt_jax.mesh.state_specs import is_placeholder, map_params_refusal
from gradopt_jax.replicas.model_axes import seen_specs
from gradopt_jax.sharding import gather, landing, refusals, step, tracing
from gradopt_jax.sharding.layout import Layout, ShardedState
from gradopt_jax.sharding.traced import Traced
from gradopt_jax.sync.settings import Settings, check_local_replicas

_MIN_SIZE = 1024


def sharded(
    inner: optax.GradientTransformation,
    axis_name: AxisName,
    codec: CodecOrRule = None,
    *,
    stacked: Stacked = None,
    local_replicas: int | None = None,
    param_specs: ParamSpecs = None,
) -> optax.GradientTransformationExtraArgs:
    """Has each replica keep and update its share of `inner`'s state, and gathers the updates.

    This is ZeRO-1. It takes the gradient of the whole batch, so the step needs no other change.
    With no codec the updates are `inner`'s own, and a norm inside it is still global. What needs a
    whole matrix, as Muon does, runs once, on that matrix's owner. All replicas get the same bits.

    Put the whole optimizer inside, with its clip. Straight after `synced_value_and_grad`, each
    replica is then sent only its share of the gradient.

    Args:
        inner: The optimizer. `init` refuses one that needs several parameters whole at once.
        axis_name: The replica axis, or a tuple of axes. With None, `inner` runs as it is.
        codec: For the updates: `Quantize`, `Cast`, a codec of your own, a rule
            `(path, leaf) -> codec`, or None to send them exactly. Leaves under 1,024 values go
            exactly.
        stacked: For Muon, how many leading axes of a leaf number layers, as a number or a function
            of its path. If the replicas divide the layers evenly, each then keeps whole layers,
            and no matrix has to travel to its owner.
        local_replicas: How many neighbouring replicas share a fast link. An update crosses the slow
            link once for each such group. By default a group is a machine, or a TPU slice.
        param_specs: The parameters' PartitionSpecs, if they are sharded over Auto mesh axes. With
            Explicit axes, the types say it.

    Returns:
        A transformation to use in place of `inner`. Its state holds `inner`'s own, sharded.

    Examples:
        >>> tx, params = gx.sharded(optax.adam(0.1), "data", gx.Quantize(4)), jnp.ones((64, 64))
        >>> with jax.set_mesh(jax.make_mesh((4,), ("data",))):
        ...     updates, state = tx.update(params, tx.init(params), params)
        >>> optax.tree.get(state, "mu").addressable_data(0).shape, round(float(updates.mean()), 2)
        ((16, 64), -0.1)
    """
    check_transformation("sharded", "inner", inner)
    axes.check_axis_name("sharded", axis_name)
    owner = axes.label("sharded", axis_name)
    shapes.check_stacked(owner, stacked)
    check_local_replicas(owner, local_replicas)
    settings = _unbiased(Settings.checked(owner, codec, False, _MIN_SIZE, 0), codec)
    inner = optax.with_extra_args_support(inner)

    def replicas() -> Axis:
        return axes.in_mesh_order(axes.find_or_alone(axis_name, owner))

    def init(params: optax.Params) -> ShardedState:
        if is_placeholder(params):
            raise map_params_refusal("a state that the replicas share out")
        axis = replicas()
        hosts.local_replicas(owner, axis, local_replicas)
        _check_whole(owner, axis, param_specs)
        layout = Layout(axis, params, seen_specs(owner, axis, params, param_specs), stacked)
        jax.eval_shape(functools.partial(rehearse, layout), params)
        return layout.fresh(inner.init, params)

    def rehearse(layout: Layout, params: optax.Params) -> None:
        """Traces an update, so that an unsuitable optimizer is refused by `init` already."""
        state = jax.eval_shape(inner.init, params)
        refusals.check_no_sync(owner, state)
        traced = stand_ins.traced(
            "sharded",
            lambda extra: Traced.of(inner, layout, params, state, params, extra),
            params,
        )
        if traced is None:
            return
        paths = tracing.paths(params)
        refusals.check_islands(owner, traced, paths)
        rows = zip(paths, jax.tree.leaves(params), traced.gradients, strict=True)
        if any(
            own.replicas and gather.is_lossy(gather.codec_for(settings, *x)) for *x, own in rows
        ):
            refusals.check_roundable(owner, inner, params, traced)

    @jit_arrays
    def run(axis: Axis, local: int, gradients: Any, state: Any, params: Any, extra: Any) -> Any:
        model = gradients if params is None else params
        layout = Layout(axis, model, shards.specs_of(owner, model, param_specs), stacked)
        used = dataclasses.replace(settings, local_replicas=local)
        return step.update(inner, used, layout, gradients, state, params, extra)

    def update(
        gradients: optax.Updates, state: ShardedState, params: optax.Params = None, **extra: Any
    ) -> tuple[optax.Updates, ShardedState]:
        if not isinstance(state, ShardedState):
            raise ValueError(
                f"{owner}: this is not a state of `sharded`. To go on from that of the plain "
                "optimizer, call gradopt_jax.hand_over(state, tx.init(params))."
            )
        axis = replicas()
        shapes.check_against_params(owner, gradients, params)
        refusals.check_summed(owner, axis, gradients)
        local = hosts.local_replicas(owner, axis, local_replicas)
        updates, state = run(axis, local, gradients, state, params, extra)
        if landing.is_compensated(state):
            message = f"{owner}: it has no derivative around `compensated`. Put it inside that."
            updates = derivatives.refused(message, updates, gradients, params)
        return updates, state

    return transformation(owner, init, update, axis_name)


def _unbiased(settings: Settings, codec: CodecOrRule) -> Settings:
    """Returns settings that round without bias, and refuse a codec that cannot."""

    def allowed(chosen: BaseCodec, what: str) -> BaseCodec:
        if (unbiased := chosen.unbiased()) is None:
            raise ValueError(
                f"{settings.owner}: {what} is {chosen!r}, which is biased, so the parameters would "
                "drift. Use Quantize or Cast."
            )
        return unbiased

    if isinstance(codec, BaseCodec):
        allowed(codec, "the codec")

    def rule(path: str, like: jax.ShapeDtypeStruct) -> BaseCodec:
        return allowed(settings.rule(path, like), f'the codec for "{path}"')

    return dataclasses.replace(settings, rule=rule)


def _check_whole(owner: str, axis: Axis, param_specs: ParamSpecs) -> None:
    given = [spec for _, spec in shards.given_specs(param_specs) if spec is not None]
    if axis.bound and set(axis.names) & set(shards.names_in(given)):
        raise ValueError(
            f"{owner}: param_specs shards a parameter over the replica axis, which is bound here, "
            "so each replica has only its own shard anyway. Call `update` outside the shard_map, "
            "or use the optimizer without `sharded`."
        )
