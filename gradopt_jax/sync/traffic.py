"""What a collective costs. The statistics and `audit` both count with this."""

import fractions


def bytes_sent(kind: str, buffer_bytes: int, replicas: int) -> int:
    """The bytes that one replica sends, given the size of its own operand.

    Args:
        kind: The collective, by XLA's name for it.
    """
    others = fractions.Fraction(replicas - 1, replicas)
    factors: dict[str, fractions.Fraction | int] = {
        "all-reduce": 2 * others,
        "all-gather": replicas - 1,
        "all-to-all": others,
        "reduce-scatter": others,
    }
    return round(buffer_bytes * factors.get(kind, 1))
