"""`audit`: what a step sends and holds, read from the compiled program."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax

from gradopt_jax.reports.collectives import Collective, collectives
from gradopt_jax.stats import display


@dataclasses.dataclass(frozen=True)
class Audit:
    """The cost of one call, for one device.

    Attributes:
        collectives: One record for each collective in the program, with `kind`, `replicas`,
            `buffer_bytes`, `times`, `conditional` and `bytes_sent`.
        peak_bytes: Arguments, results and temporaries, less what donation lets them share. NaN if
            the backend does not say.
    """

    collectives: tuple[Collective, ...]
    peak_bytes: float

    @property
    def bytes_sent(self) -> int:
        """What the collectives send that run on every call."""
        return sum(each.bytes_sent for each in self.collectives if not each.conditional)

    @property
    def conditional_bytes_sent(self) -> int:
        """What the others would send if each ran: all branches of a conditional added up."""
        return sum(each.bytes_sent for each in self.collectives if each.conditional)

    def summary(self) -> str:
        """The totals as lines of text."""
        return display.text("Audit", self._totals())

    def _repr_html_(self) -> str:
        return display.html("Audit", self._totals())

    def _totals(self) -> dict[str, float]:
        names = "bytes_sent", "conditional_bytes_sent", "peak_bytes"
        return {"collectives": len(self.collectives)} | {n: getattr(self, n) for n in names}


def audit(jitted_fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Audit:
    """Compiles `jitted_fn` for these arguments, without running it, and reads off its cost.

    Args:
        jitted_fn: The result of `jax.jit` or `jax.pmap`. Any other function is jitted first.
        *args: Its arguments, or their `jax.ShapeDtypeStruct`s.
        **kwargs: Likewise.

    Raises:
        ValueError: If the program cannot be read, or sends data in a way that cannot be counted.

    Examples:
        >>> report = gx.audit(jax.jit(jnp.negative, donate_argnums=0), jnp.ones(1000))
        >>> report.bytes_sent, report.peak_bytes
        (0, 4000)
    """
    if not callable(jitted_fn):
        raise TypeError(
            f"audit: the first argument is a {type(jitted_fn).__name__}. Pass the step itself and "
            "then its arguments, as in audit(step, params, state, batch)."
        )
    lower = jitted_fn.lower if hasattr(jitted_fn, "lower") else jax.jit(jitted_fn).lower
    return audit_compiled(lower(*args, **kwargs).compile())


def audit_compiled(compiled: jax.stages.Compiled) -> Audit:
    memory: Any = compiled.memory_analysis()
    peak = float("nan")
    if memory is not None:
        held = memory.argument_size_in_bytes + memory.output_size_in_bytes
        peak = held + memory.temp_size_in_bytes - memory.alias_size_in_bytes
    return Audit(collectives(compiled.as_text() or ""), peak)
