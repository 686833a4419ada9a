"""Where the arrays of an optimizer state belong: as PartitionSpecs, and in Flax's metadata."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import PartitionSpec as P

from gradopt_jax.backend import boxes, host
from gradopt_jax.checks.arguments import check_transformation
from gradopt_jax.mesh import axes, shards, stacking
from gradopt_jax.mesh.axes import AxisName
from gradopt_jax.mesh.division import Division
from gradopt_jax.mesh.notes import STATE, Notes

Names = tuple[str, ...]
# Fields with an entry for each parameter that is not shaped like it. The last two are Adafactor's.
_SUMMARIES = {"memory", "gradient_rows", "update_rows", "v_row", "v_col"}
_COUNTS = {"compression_totals", "distributed_totals", "gradient_totals", "recent_sizes"}
_COUNTS |= {"round_weights", "round_faults", "round_reach", "parameter_norms"}
_COUNTS |= {"gradient_layers", "gradient_watch", "update_layers", "update_watch"}


def may_be_divided(names: Names, x: Any) -> bool:
    """Returns whether `sharded` divides an array of its state, if that is large enough.

    Statistics stay whole, so that they can be read anywhere.
    """
    is_key = jnp.issubdtype(jnp.result_type(x), jax.dtypes.extended)
    return not is_key and not {*_COUNTS, "gradient_rows", "update_rows"}.intersection(names)


def _divided(notes: Notes, names: Names, x: Any, spec: P, axis_name: AxisName) -> P:
    """Returns the spec of an array in a state of `sharded`, given that along the model's axes."""
    if axis_name is None or not may_be_divided(names, x):
        return spec
    replicas = axes.in_mesh_order(axes.find(axis_name, "state_specs")).names
    if names[-1] not in ("headers", "levels"):
        note = notes.of(names)
        return Division.of(jnp.shape(x), spec, replicas, bool(note and note.by_layer)).spec
    # The first axes of low-bit state are the grid of the shares.
    grid = jnp.shape(x)[: -1 if names[-1] == "headers" else -2]
    own = Division.of(grid, spec)
    if math.prod(own.local_shape) == 1:
        return spec
    left = tuple(name for name in replicas if name not in own.names)
    return Division(grid, own.model, left, int(np.argmax(own.local_shape))).spec


def state_specs(
    state: optax.OptState, axis_name: AxisName, *, param_specs: shards.ParamSpecs = None
) -> Any:
    """Returns a state's PartitionSpecs, for `shard_map`, `out_shardings` and checkpoints.

    Args:
        state: Any pytree that holds optimizer states, or its shapes from `jax.eval_shape`.
        axis_name: The replica axis.
        param_specs: The parameters' PartitionSpecs or shardings. Shapes do not show how arrays are
            sharded over Auto axes, so pass these with them.

    Returns:
        A pytree like `state`. Per-replica arrays have `axis_name` first. An array that is sharded
        over other mesh axes keeps those, and with `param_specs`, a parameter's state has its spec.

    Examples:
        >>> state = jax.eval_shape(gx.all_reduce("data", gx.Sign()).init, jnp.zeros(2000))
        >>> specs = gx.state_specs(state, "data")
        >>> specs.per_replica_residual == jax.P("data"), specs.step == jax.P()
        (True, True)
    """
    axes.check_axis_name("state_specs", axis_name)
    if any(map(_is_placed_on_host, jax.tree.leaves(state))):
        raise ValueError(
            "state_specs: this state is in the host's memory, but a PartitionSpec stands for the "
            "device's, and would move it there. Use gradopt_jax.state_shardings(tx, params). For "
            "shard_map, take the `.spec` of each of those."
        )
    return specs_in_any_memory(state, axis_name, param_specs)


def _is_placed_on_host(x: Any) -> bool:
    sharding = None if isinstance(x, jax.core.Tracer) else getattr(x, "sharding", None)
    return getattr(sharding, "memory_kind", None) == host.KIND


def specs_in_any_memory(
    state: optax.OptState, axis_name: AxisName, param_specs: shards.ParamSpecs
) -> Any:
    """Does the work of `state_specs`, for a caller that keeps each array's memory."""
    given = {boxes.names(path): spec for path, spec in shards.given_specs(param_specs)}
    notes = Notes(state)

    def spec(path: boxes.Path, x: Any) -> P:
        lead = int(stacking.is_per_replica(path) and jnp.ndim(x) > 0)
        found = _of_parameter(boxes.names(path), jnp.shape(x)[lead:], given)
        if "in_flight" in boxes.names(path) and any(given.values()):
            # Each device holds its shards of `diloco`'s flat buffers along their last axis.
            names = tuple(sorted(shards.names_in(filter(None, given.values())), key=str))
            found = P(None, None, names) if jnp.ndim(x) - lead == 3 else P()
        if STATE in boxes.names(path) and not lead:
            placed = shards.placement(x)
            found = P() if found is None else found
            found = (
                placed if any(placed) else _divided(notes, boxes.names(path), x, found, axis_name)
            )
        if found is None:
            found = shards.without(shards.placement(x), axes.axis_names(axis_name))[lead:]
        entries = [axis_name] * lead + list(found)
        while entries and entries[-1] is None:
            entries.pop()
        return P(*entries)

    return jax.tree.structure(state).unflatten(spec(*x) for x in boxes.leaves_with_path(state))


def state_shardings(tx: optax.GradientTransformation, params: optax.Params) -> Any:
    """Returns the shardings of `tx.init(params)`, which also say what lies in the host's memory.

    With `memory="host"`, use them in place of `state_specs` for `in_shardings`, `out_shardings`
    and checkpoints. A PartitionSpec, or a shape from `jax.eval_shape`, stands for the device.

    Args:
        tx: The optimizer. Its `init` is compiled, and not run.
        params: The parameters, or `jax.ShapeDtypeStruct`s with their shardings.

    Returns:
        A pytree like the state, with a `jax.sharding.Sharding` for each array.

    Examples:
        >>> tx = gx.chunked(optax.sgd(0.1, momentum=0.9), memory="host")
        >>> gx.state_shardings(tx, jnp.zeros((64, 64))).inner_state[0].trace.memory_kind
        'pinned_host'
    """
    check_transformation("state_shardings", "tx", tx)
    compiled = jax.jit(tx.init, keep_unused=True).lower(params).compile()
    specs = specs_in_any_memory(compiled.out_info, None, jax.tree.map(shards.placement, params))

    def sharding(path: boxes.Path, found: Any, spec: P) -> jax.sharding.Sharding:
        # Along Auto axes XLA replicates zeros, where `init` without `jit` follows the parameter.
        follows = any(spec) and found.is_fully_replicated and not stacking.is_per_replica(path)
        return found.update(spec=spec) if follows else found

    return jax.tree.map_with_path(sharding, compiled.output_shardings, specs)


def _of_parameter(names: Names, shape: Sequence[int], given: dict[Names, Any]) -> Any:
    """Returns the spec of a state's array, from the parameter whose path lies within `names`.

    It is None if `given` has no spec for such a parameter, and `P()` if the array is a count or a
    summary, or if the spec does not fit its shape.
    """
    starts = [
        (i, stop)
        for i in range(len(names))
        for stop in range(i, len(names) + 1)
        if names[i:stop] in given
    ]
    # The states of a chain and the parameters in a list both have digits for names. So if every
    # match starts with a digit, the one that ends last counts.
    by_name = [x for x in starts if not names[x[0]].isdigit()]
    start, stop = by_name[0] if by_name else max(starts, key=lambda x: x[1], default=(0, 0))
    spec = given.get(names[start:stop])
    fields = set(names[:start] + names[stop:])
    if spec is None:
        return None
    if fields & _COUNTS or fields & _SUMMARIES and "previous" not in fields:
        return P()
    fits = len(spec) <= len(shape)
    if fits and not jax.sharding.get_abstract_mesh().empty:
        fits = not any(size % count for size, count in zip(shape, shards.grid(spec), strict=False))
    return spec if fits and math.prod(shape) > 1 else P()


def placeable(
    init: Callable[[Any], Any], update: Callable[..., Any], axis_name: AxisName = None
) -> tuple[Callable[[Any], Any], Callable[..., Any]]:
    """Wraps `init` and `update`, so that Flax and `optax.tree_map_params` place the state right.

    A state that is built like the parameters inherits their boxes, and with them a sharding that is
    wrong for an array of another shape. So `init` corrects it. Pytrees whose boxes differ do not
    match, so `update` runs on the parameters' own boxes again.
    """

    def placed_init(params: optax.Params) -> Any:
        def fitted(path: boxes.Path, box: Any, own: Any) -> Any:
            lead = int(stacking.is_per_replica(path))
            if boxes.is_variable(box) and any(map(host.holds, jax.tree.leaves(box))):
                # NNX would place the array by its sharding metadata, which stands for the device.
                box = box.replace(eager_sharding=False)
            if not (boxes.axis_names(own) and jax.tree.leaves(box)) or lead and axis_name is None:
                return box
            if STATE in boxes.names(path) and not lead:
                return _named_as_divided(notes, boxes.names(path), box, own, axis_name)
            return boxes.renamed(box, (axis_name,) * lead + _fitting_names(box, own, lead))

        notes = Notes(state := init(params))
        return _for_map_params(state) if is_placeholder(params) else _edit(state, params, fitted)

    def placed_update(
        gradients: optax.Updates, state: optax.OptState, params: optax.Params = None, **extra: Any
    ) -> Any:
        def inherited(_: boxes.Path, box: Any, own: Any) -> Any:
            return boxes.holding(own, boxes.content(box))

        def restored(old: Any, new: Any) -> Any:
            return inherited((), new, old) if boxes.is_box(old) else new

        if not any(map(boxes.is_box, jax.tree.leaves(state, boxes.is_box))):
            return update(gradients, state, params, **extra)
        updates, new = update(gradients, _edit(state, gradients, inherited), params, **extra)
        return updates, jax.tree.map(restored, state, new, is_leaf=boxes.is_box)

    return placed_init, placed_update


def _edit(
    state: optax.OptState, params: optax.Params, change: Callable[[boxes.Path, Any, Any], Any]
) -> Any:
    """Replaces each box of `state` by `change(path, box, its parameter's box)`."""
    nodes = jax.tree.leaves_with_path(params, boxes.is_box)
    owners = {boxes.names(path): x for path, x in nodes if boxes.is_box(x)}

    def edited(path: boxes.Path, node: Any) -> Any:
        names = boxes.names(path)
        endings = [names[i:] for i in range(len(names) + 1) if names[i:] in owners]
        return change(path, node, owners[endings[0]]) if endings and boxes.is_box(node) else node

    return jax.tree.map_with_path(edited, state, is_leaf=boxes.is_box) if owners else state


def _named_as_divided(notes: Notes, names: Names, box: Any, own: Any, axis_name: AxisName) -> Any:
    """Returns a box in a state of `sharded`, with the replica axis among its names."""
    given, (path, x) = boxes.axis_names(own), boxes.leaves_with_path(box)[0]
    if len(given) > jnp.ndim(x) - bool(path):  # It is a summary, such as Adafactor's.
        given = ()
    mesh = jax.sharding.get_abstract_mesh()
    if set(shards.names_in([P(*given)])) <= set(mesh.axis_names):
        spec = _divided(notes, names + boxes.names(path), x, P(*given), axis_name)
        return boxes.renamed(box, tuple(spec))
    # Logical names cannot say it, so NNX has to leave the array where it is.
    return (
        box.replace(eager_sharding=False) if boxes.is_variable(box) else boxes.renamed(box, given)
    )


def _fitting_names(box: Any, own: Any, lead: int) -> tuple[Any, ...]:
    """Returns the names that suit all arrays in a state's `box`, behind their replica axis."""
    names, whole = boxes.axis_names(own), jnp.shape(jax.tree.leaves(own)[0])
    shapes = [jnp.shape(x)[lead:] for x in jax.tree.leaves(box)]
    if all(shape == whole for shape in shapes):
        return names
    if all(len(shape) > len(whole) for shape in shapes):  # The grid of the shards is in front.
        return tuple(x if size > 1 else None for x, size in zip(names, shapes[0], strict=False))
    return ()


def is_placeholder(node: Any) -> bool:
    """Returns whether `node` is the stand-in that `optax.tree_map_params` hands `init`.

    Optax finds the parameters' places in a state with it.
    """
    return type(node).__name__.endswith("ParamsPlaceholder")


def map_params_refusal(what: str) -> ValueError:
    return ValueError(
        f"optax.tree_map_params: {what} is not shaped like the parameters. To place this state, "
        "use gradopt_jax.state_specs(state, axis_name, param_specs=param_specs)."
    )


def _for_map_params(state: optax.OptState) -> Any:
    """Adapts the state that `init` made from the placeholder of `optax.tree_map_params`.

    Optax treats each placeholder as a pytree like the parameters. So factors and summaries become
    plain leaves, and per-replica state is refused.
    """

    def adapted(path: boxes.Path, node: Any) -> Any:
        if is_placeholder(node) and stacking.is_per_replica(path):
            raise map_params_refusal("what each replica keeps for itself")
        is_summary = is_placeholder(node) and {"factors", *_SUMMARIES}.intersection(
            boxes.names(path)
        )
        return 0 if is_summary else node

    return jax.tree.map_with_path(adapted, state, is_leaf=is_placeholder)
