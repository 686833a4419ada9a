"""Runs a function as a GPU would, with subnormal numbers. XLA's CPU code flushes them to zero.

The function's jaxpr is evaluated one equation at a time, with NumPy doing the arithmetic.
"""

import jax
import numpy as np
from jax.extend import core


def _reduction(fn):
    return lambda x, axes, **_: fn(x, axis=tuple(axes))


def _broadcast(x, shape, broadcast_dimensions, **_):
    new_axes = tuple(i for i in range(len(shape)) if i not in broadcast_dimensions)
    return np.broadcast_to(np.expand_dims(x, new_axes), shape)


_UFUNCS = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "neg": np.negative,
    "abs": np.abs,
    "max": np.maximum,
    "min": np.minimum,
    "sqrt": np.sqrt,
    "square": np.square,
    "sign": np.sign,
    "floor": np.floor,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
}
_RULES = {name: lambda *x, fn=fn, **_: fn(*x) for name, fn in _UFUNCS.items()} | {
    "div": lambda x, y: x / y if x.dtype.kind == "f" else jax.lax.div(x, y),
    "integer_pow": lambda x, y: x**y,
    "select_n": lambda which, *cases: np.choose(which.astype(int), cases),
    "convert_element_type": lambda x, **_: x,
    "reduce_sum": _reduction(np.sum),
    "reduce_max": _reduction(np.max),
    "reduce_min": _reduction(np.min),
    "broadcast_in_dim": _broadcast,
    "squeeze": lambda x, dimensions: x.squeeze(dimensions),
    "reshape": lambda x, new_sizes, dimensions, **_: x.transpose(
        dimensions or range(x.ndim)
    ).reshape(new_sizes),
}


def _equation(eqn, inputs):
    name, params = eqn.primitive.name, eqn.params
    if name in ("jit", "closed_call", "custom_jvp_call"):
        return _evaluate(params.get("jaxpr") or params["call_jaxpr"], inputs)
    if name == "cond":
        return _evaluate(params["branches"][int(inputs[0])], inputs[1:])
    dtypes = [x.aval.dtype for x in (*eqn.invars, *eqn.outvars)]
    if name in _RULES and all(isinstance(dtype, np.dtype) for dtype in dtypes):
        return [np.asarray(_RULES[name](*map(np.asarray, inputs), **params)).astype(dtypes[-1])]
    result = eqn.primitive.bind(*inputs, **eqn.primitive.get_bind_params(params))
    return result if eqn.primitive.multiple_results else [result]


def _evaluate(closed, arguments):
    jaxpr = getattr(closed, "jaxpr", closed)
    known = dict(zip(jaxpr.invars, arguments, strict=True))
    known.update(zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True))

    def value(x):
        return np.asarray(x.val, x.aval.dtype) if isinstance(x, core.Literal) else known[x]

    for eqn in jaxpr.eqns:
        known.update(zip(eqn.outvars, _equation(eqn, list(map(value, eqn.invars))), strict=True))
    return list(map(value, jaxpr.outvars))


def keeping_subnormals(fn, *example):
    """`fn`, for arguments with the types of `example`."""
    closed, shapes = jax.make_jaxpr(fn, return_shape=True)(*example)

    def run(*args):
        with np.errstate(all="ignore"):
            return jax.tree.structure(shapes).unflatten(_evaluate(closed, jax.tree.leaves(args)))

    return run
