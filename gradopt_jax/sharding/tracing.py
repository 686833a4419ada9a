"""Traces a function on whole arrays, given only how its arguments are divided."""

from collections.abc import Callable, Container, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from gradopt_jax.backend import boxes
from gradopt_jax.backend.known_calls import SQUARES
from gradopt_jax.checks.shapes import path_name
from gradopt_jax.chunking.graph import AnyButScalars, Graph, Value
from gradopt_jax.mesh.division import Division
from gradopt_jax.sharding.owners import Share
from gradopt_jax.sharding.shares import Run


def names(tree: Any) -> list[tuple[str, ...]]:
    return [boxes.names(path) for path, _ in boxes.leaves_with_path(tree)]


def paths(tree: Any) -> list[str]:
    """Returns each array's path, as a codec rule and a message get it."""
    return [path_name(path) for path, _ in boxes.leaves_with_path(tree)]


def whole_graph(fn: Callable[..., Any], args: Any, divisions: Sequence[Division]) -> Graph:
    """Returns the graph of `fn(*args)`, where each array has the shape of its division."""
    leaves, structure = jax.tree.flatten(args)
    likes = []
    for x, own in zip(leaves, divisions, strict=True):
        kind = jax.typeof(x)
        likes.append(jax.ShapeDtypeStruct(own.shape, kind.dtype, weak_type=kind.weak_type))
    return Graph(lambda *x: fn(*structure.unflatten(x)), likes, AnyButScalars(), [SQUARES])


def run(
    graph: Graph,
    shares: Sequence[Any],
    divisions: Sequence[Division],
    constants: dict[Value, Any],
    rough: Container[Value] = (),
) -> Run:
    """Runs a graph, given this device's share of each input."""
    given = dict(constants)
    for value, x, own in zip(graph.inputs, shares, divisions, strict=True):
        given[value] = Share(jnp.asarray(x), own) if own.names else x
    return Run(graph, given, rough)


def run_on_shares(
    fn: Callable[..., Any], args: Any, ins: Sequence[Division], outs: Sequence[Division]
) -> Any:
    """Returns this device's shares of `fn(*args)`, given its shares of the arguments."""
    graph = whole_graph(fn, args, ins)
    done = run(graph, jax.tree.leaves(args), ins, graph.constants)
    return jax.tree.structure(graph.results).unflatten(done.results(graph.outputs, outs))
