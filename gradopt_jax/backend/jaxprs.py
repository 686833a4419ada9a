"""Reads traced programs, and runs them again with changes, alike in all JAX versions."""

import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core, source_info_util
from jax.sharding import AbstractMesh

from gradopt_jax.backend.known_calls import WORTH_STORING

Traced = Any
"""A jaxpr, with or without its constants."""
Equation = core.JaxprEqn
Rule = Callable[[Equation, list[Any]], Sequence[Any]]
"""From an equation and the values of its inputs, to those of its outputs."""

CHECKPOINTS = "checkpoint", "remat2"
CALLS = "jit", "closed_call"
CUSTOM_DERIVATIVES = "custom_jvp_call", "custom_vjp_call"
ANY_CALLS = *CALLS, *CHECKPOINTS, *CUSTOM_DERIVATIVES
ELEMENTWISE = frozenset(
    """abs acos acosh add add_any and asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt ceil
    clamp clz complex conj convert_element_type cos cosh digamma div eq eq_to erf erf_inv erfc exp
    exp2 expm1 floor ge gt igamma igammac imag integer_pow is_finite le le_to lgamma log log1p log2
    logistic lt lt_to max min mul ne neg nextafter not one_minus_square or population_count pow
    pvary real reduce_precision rem round rsqrt select_n shift_left shift_right_arithmetic
    shift_right_logical sign sin sinh sqrt square sub tan tanh xor bitcast_convert_type""".split()  # noqa: SIM905
)
UNCHANGING = frozenset(
    {"copy", "name", "reshard", "sharding_constraint", "stop_gradient", WORTH_STORING}
)
REDUCTIONS = frozenset(f"reduce_{x}" for x in ("sum", "prod", "max", "min", "and", "or"))
_NO_MESH = AbstractMesh((), ())


def opened(traced: Traced) -> Any:
    """Returns the bare jaxpr of `traced`, without its constants."""
    return getattr(traced, "jaxpr", traced)


class Bare(NamedTuple):
    """A jaxpr to read or replay later. In newer versions, JAX's own would keep tracers alive."""

    constvars: Sequence[Any]
    invars: Sequence[Any]
    eqns: Sequence[Equation]
    outvars: Sequence[Any]

    @classmethod
    def of(cls, traced: Traced) -> "Bare":
        return cls(*(getattr(opened(traced), name) for name in cls._fields))


def described(eqn: Equation) -> tuple[str, dict[str, Any]]:
    """Returns the name and the parameters of an equation's primitive.

    With `jax_remat3`, a checkpoint and a `checkpoint_name` are objects that one primitive calls.
    They are described as they are without that flag.
    """
    for x in eqn.params.values():
        if name := {"RematTraced": "checkpoint", "CheckpointName": "name"}.get(type(x).__name__):
            return name, x.params
    return eqn.primitive.name, eqn.params


def expansion(eqn: Equation) -> Callable[..., list[Any]] | None:
    """Returns the function of flat inputs that an equation stands for, if it is a composite.

    Newer versions of JAX trace `jnp.frexp` and its like as objects that hold their inputs' types.
    """
    composite = next((x for x in eqn.params.values() if hasattr(x, "expand")), None)
    if composite is None:
        return None
    return lambda *x: jax.tree.leaves(composite.expand(*jax.tree.unflatten(composite.in_tree, x)))


def callee(eqn: Equation) -> Traced:
    """Returns the jaxpr that a call, a checkpoint, a custom derivative or a scan runs."""
    params = described(eqn)[1]
    return params.get("jaxpr") or params["call_jaxpr"]


def replay(
    traced: Traced, arguments: Sequence[Any], rule: Rule, constants: Any = None
) -> list[Any]:
    """Returns the outputs of `traced`, with `rule` in place of each equation."""
    jaxpr = opened(traced)
    constants = getattr(traced, "consts", ()) if constants is None else constants
    known = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*constants, *arguments), strict=True))
    return _evaluate(jaxpr.eqns, known, jaxpr.outvars, rule)


def _evaluate(
    eqns: Sequence[Equation], known: dict[Any, Any], outputs: Sequence[Any], rule: Rule
) -> list[Any]:
    """Runs equations, adds their results to the `known` variables, and returns `outputs`."""

    def value(atom: Any) -> Any:
        return atom.val if isinstance(atom, core.Literal) else known[atom]

    for eqn in eqns:
        known.update(zip(eqn.outvars, rule(eqn, list(map(value, eqn.invars))), strict=True))
    return list(map(value, outputs))


@contextlib.contextmanager
def on_mesh(mesh: AbstractMesh) -> Iterator[None]:
    """Sets the abstract mesh. JAX lets one of another size in only by way of an empty one."""
    with jax.sharding.use_abstract_mesh(_NO_MESH), jax.sharding.use_abstract_mesh(mesh):
        yield


@contextlib.contextmanager
def at(eqn: Equation, keeps_mesh: bool = False) -> Iterator[None]:
    """Makes what is traced inside stand for `eqn`, with its source line, its names and its mesh."""
    names = source_info_util.current_name_stack() + eqn.source_info.name_stack
    source = source_info_util.user_context(eqn.source_info.traceback, name_stack=names)
    outer = jax.sharding.get_abstract_mesh()
    with source, eqn.ctx.manager:
        # JAX may reuse a function that it traced before any mesh was set.
        own = jax.sharding.get_abstract_mesh()
        with on_mesh(outer) if keeps_mesh or own.empty else contextlib.nullcontext():
            yield


def apply(eqn: Equation, inputs: Sequence[Any], **changes: Any) -> Sequence[Any]:
    """Applies an equation's primitive to `inputs`, with some of its parameters changed."""
    result = eqn.primitive.bind(*inputs, **eqn.primitive.get_bind_params(eqn.params | changes))
    return result if eqn.primitive.multiple_results else [result]


def bind(eqn: Equation, inputs: Sequence[Any], **changes: Any) -> Sequence[Any]:
    """Runs one equation on the current mesh, with some of its parameters changed."""
    with at(eqn, keeps_mesh=True):
        return apply(eqn, inputs, **changes)


def as_traced(eqn: Equation, inputs: Sequence[Any]) -> Sequence[Any]:
    """Runs one equation as it stands, on its own mesh."""
    with at(eqn):
        return apply(eqn, inputs)


def line(eqn: Equation) -> str:
    """Returns the user's file and line that made an equation."""
    return source_info_util.summarize(eqn.source_info)


def equations(traced: Traced, but: str = "") -> Iterator[Equation]:
    """Yields all equations, nested ones too. A function that is called often is visited once.

    It leaves out those of the primitive `but`, and all that they hold.
    """
    waiting, seen = [opened(traced)], set()
    while waiting:
        if id(jaxpr := waiting.pop()) not in seen:
            seen.add(id(jaxpr))
            for eqn in (x for x in jaxpr.eqns if x.primitive.name != but):
                yield eqn
                waiting += core.jaxprs_in_params(eqn.params)


def within(eqn: Equation) -> Iterator[Equation]:
    """Yields an equation, and all that it holds."""
    yield eqn
    for jaxpr in core.jaxprs_in_params(eqn.params):
        yield from equations(jaxpr)


def scan_parts(eqn: Equation, inputs: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any]]:
    """Returns a scan's inputs, as its constants, its carry and what it scans over."""
    body = opened(eqn.params["jaxpr"])

    # Constants and the carry have the same rank outside and inside the body. What is scanned over,
    # or stacked as an output, has one more axis outside.
    def unstacked(outer: Sequence[Any], inner: Sequence[Any]) -> int:
        return sum(x.aval.ndim == y.aval.ndim for x, y in zip(outer, inner, strict=True))

    stop = unstacked(eqn.invars, body.invars)
    start = stop - unstacked(eqn.outvars, body.outvars)
    return list(inputs[:start]), list(inputs[start:stop]), list(inputs[stop:])


def fingerprint(traced: Traced) -> Hashable:
    """Returns a key that two traces share only if they compute the same from their constants."""
    jaxpr = opened(traced)
    numbers = {x: i for i, x in enumerate((*jaxpr.constvars, *jaxpr.invars))}

    def atom(x: Any) -> Hashable:
        return (x.aval, _content(x.val)) if isinstance(x, core.Literal) else numbers[x]

    rows: list[Hashable] = [tuple(x.aval for x in numbers)]
    for eqn in jaxpr.eqns:
        # A custom derivative's rule is a new closure in each trace, and is not run.
        is_custom = eqn.primitive.name in CUSTOM_DERIVATIVES
        params = [callee(eqn)] if is_custom else sorted(eqn.params.items())
        rows.append((eqn.primitive, tuple(map(atom, eqn.invars)), _content(params)))
        numbers |= {x: len(numbers) + i for i, x in enumerate(eqn.outvars)}
    return *rows, tuple(map(atom, jaxpr.outvars))


def signature(eqn: Equation) -> Hashable:
    """Returns a key that two equations share only if they do the same to like operands."""
    types = tuple(x.aval for x in (*eqn.invars, *eqn.outvars))
    return eqn.primitive, types, _content(sorted(eqn.params.items()))


def _content(x: Any) -> Hashable:
    """Returns a key for a literal, or for an equation's parameter."""
    if isinstance(x, core.Jaxpr | core.ClosedJaxpr):
        return fingerprint(x), _content(getattr(x, "consts", ()))
    if isinstance(x, tuple | list):
        return tuple(map(_content, x))
    if isinstance(x, jax.Array) or not isinstance(x, Hashable) and not hasattr(x, "__array__"):
        return id(x)  # The trace that is kept with the key keeps it alive.
    if isinstance(x, float | complex) or hasattr(x, "__array__") and not isinstance(x, type):
        return np.shape(x), str(np.asarray(x).dtype), np.asarray(x).tobytes()
    return x


def halves(traced: Traced, early: int, results: int) -> tuple[Callable[..., Any], ...]:
    """Cuts a trace in two: what its first `early` inputs decide, and the rest.

    Returns:
        `first(inputs) -> outputs, saved`, for the first `results` outputs, and
        `second(saved, later inputs) -> later outputs`.
    """
    jaxpr = Bare.of(traced)
    late, before, after = set(jaxpr.invars[early:]), [], []
    for eqn in jaxpr.eqns:
        if late.isdisjoint(_variables(eqn.invars)):
            before.append(eqn)
        else:
            after.append(eqn)
            late.update(eqn.outvars)
    read = [*(x for eqn in after for x in eqn.invars), *jaxpr.outvars[results:]]
    saved = [x for x in dict.fromkeys(_variables(read)) if x not in late]

    def first(inputs: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        variables = *jaxpr.constvars, *jaxpr.invars[:early]
        known = dict(zip(variables, (*traced.consts, *inputs), strict=True))
        outputs = _evaluate(before, known, jaxpr.outvars[:results], as_traced)
        return outputs, [known[x] for x in saved]

    def second(values: Sequence[Any], inputs: Sequence[Any]) -> list[Any]:
        known = dict(zip((*saved, *jaxpr.invars[early:]), (*values, *inputs), strict=True))
        return _evaluate(after, known, jaxpr.outvars[results:], as_traced)

    return first, second


def values(traced: Traced, arguments: Sequence[Any], wanted: Sequence[Any]) -> list[Any]:
    """Runs a trace as it stands, and returns the values of any of its variables."""
    bare = Bare.of(traced)._replace(outvars=wanted)
    return replay(bare, arguments, as_traced, getattr(traced, "consts", ()))


def last_part(traced: Traced, outputs: Sequence[Any], is_given: Callable[[Any], bool]) -> Bare:
    """Returns the equations that lead to `outputs` from the variables that are given.

    Its inputs are those of these variables that it reads, and any inputs of `traced` that it reads.
    """
    needed, eqns = dict.fromkeys(_variables(outputs)), []
    for eqn in reversed(opened(traced).eqns):
        if any(x in needed and not is_given(x) for x in eqn.outvars):
            needed = {x: None for x in needed if x not in eqn.outvars}
            needed |= dict.fromkeys(_variables(eqn.invars))
            eqns.append(eqn)
    return Bare((), list(needed), eqns[::-1], outputs)


def _variables(atoms: Sequence[Any]) -> list[Any]:
    return [x for x in atoms if not isinstance(x, core.Literal)]
