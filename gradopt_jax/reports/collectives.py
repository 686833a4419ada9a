"""Counts the collectives of a compiled XLA program."""

import dataclasses
import math
import re
from collections.abc import Iterator

from gradopt_jax.backend import hlo
from gradopt_jax.sync import traffic

_KINDS = (
    "all-reduce",
    "all-gather",
    "all-to-all",
    "ragged-all-to-all",
    "reduce-scatter",
    "collective-permute",
    "collective-broadcast",
)
# Signs that an instruction which is none of those sends data all the same.
_OPAQUE = re.compile(r'replica_groups=|source_target_pairs=|"has_communication": ?true')


@dataclasses.dataclass(frozen=True)
class Collective:
    """One collective in a compiled program.

    Attributes:
        kind: XLA's name for it, such as "all-reduce".
        replicas: How many devices take part in it together.
        buffer_bytes: The size of one device's operands.
        times: How often it runs in a call: more than once in a loop.
        conditional: It is in a branch, or in a loop of unknown length, so it may not run.
    """

    kind: str
    replicas: int
    buffer_bytes: int
    times: int
    conditional: bool

    @property
    def bytes_sent(self) -> int:
        """What one device sends, over all the times it runs."""
        return self.times * traffic.bytes_sent(self.kind, self.buffer_bytes, self.replicas)


def collectives(text: str) -> tuple[Collective, ...]:
    """The collectives between two or more devices, in the program's order."""
    program = hlo.Program(text)
    counts = re.findall(r"\b(?:num_partitions|replica_count)=(\d+)", text.partition("\n")[0])
    devices = math.prod(map(int, counts))

    def walk(name: str, times: int, conditional: bool, chains: set[str]) -> Iterator[Collective]:
        for each in program.computations[name].values():
            kind = each.operation.removesuffix("-start")
            if kind in _KINDS:
                # A TPU prints an overlapped collective in each of the fusions that it spans.
                chain = re.search(r'chain_id="(\d+)"', each.rest)
                if chain and chain[1] in chains:
                    continue
                chains.update(chain.groups() if chain else ())
                # It also prints a reduce-scatter as an all-reduce and a slice, fused.
                kind = "reduce-scatter" if name.startswith("%all-reduce-scatter") else kind
                size = sum(hlo.type_bytes(x.type) for x in program.operands(name, each))
                yield Collective(kind, _group_size(each.rest, devices), size, times, conditional)
            elif each.operation.endswith(("-done", "-update")):
                continue
            elif _OPAQUE.search(each.rest) or (
                kind == "send" and "is_host_transfer" not in each.rest
            ):
                raise ValueError(
                    f"audit: the program's {each.name}, a {each.operation}, sends data in a way "
                    "that audit cannot count. Audit a function that leaves this operation out."
                )
            else:
                trips = program.trips(name, each) if kind == "while" else 1
                unsure = conditional or kind == "conditional" or trips is None
                for callee in each.callees:
                    seen = chains if kind == "fusion" else set()
                    yield from walk(callee, times * (trips or 1), unsure, seen)

    return tuple(x for x in walk(program.entry, 1, False, set()) if x.replicas > 1)


def _group_size(attributes: str, devices: int) -> int:
    """XLA writes groups as lists, as a reshaped range, or as axes of a mesh."""
    groups = attributes.partition("replica_groups=")[2]
    if listed := re.match(r"\{\{([\d,]+)\}", groups):
        return listed[1].count(",") + 1
    if reshaped := re.match(r"\[\d+,(\d+)\]<=", groups):
        return int(reshaped[1])
    if meshed := re.match(r"mesh\[(.*?)\].*?\{(.*?)\}", groups):
        sizes = dict(re.findall(r"'(.*?)'=(\d+)", meshed[1]))
        used = re.findall(r"'(.*?)'(?::\(\d+\)(\d+))?", meshed[2])
        return math.prod(int(part or sizes[name]) for name, part in used)
    if groups and not groups.startswith("{}"):
        raise ValueError(f"audit: it cannot read replica_groups={groups[:60]}. Try an older JAX.")
    return devices
