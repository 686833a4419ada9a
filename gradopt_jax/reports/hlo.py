"""Reads the collectives out of the text of a compiled XLA program."""

import dataclasses
import math
import re
from collections.abc import Iterator

from gradopt_jax.distributed import traffic

_KINDS = (
    "all-reduce",
    "all-gather",
    "all-to-all",
    "ragged-all-to-all",
    "reduce-scatter",
    "collective-permute",
    "collective-broadcast",
)
_HEADER = re.compile(r"(ENTRY )?(%[\w.\-]+) .*\{$")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?(%[\w.\-]+) = (.*?) ([a-z][a-z\-]*)\((.*)")
_NAME = re.compile(r"%[\w.\-]+")
_CALLEES = re.compile(
    r"\b(?:calls|to_apply|body|condition|\w+_computations?)=(%[\w.\-]+|\{[^}]*\})"
)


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


@dataclasses.dataclass(frozen=True)
class _Instruction:
    type: str
    operation: str
    rest: str


def collectives(text: str) -> tuple[Collective, ...]:
    """The collectives between two or more devices, in the program's order."""
    computations, entry = _parse(text)
    counts = re.findall(r"\b(?:num_partitions|replica_count)=(\d+)", text.partition("\n")[0])
    devices = math.prod(map(int, counts))

    def walk(name: str, times: int, conditional: bool) -> Iterator[Collective]:
        instructions = computations[name]
        for instruction in instructions.values():
            operation, rest = instruction.operation, instruction.rest
            kind = operation.removesuffix("-start")
            if kind in _KINDS:
                operands = _NAME.findall(re.split(r"\)(?:, \w+=|$)", rest)[0])
                size = sum(_type_bytes(instructions[operand].type) for operand in operands)
                yield Collective(kind, _group_size(rest, devices), size, times, conditional)
            elif not operation.endswith(("-done", "-update")):
                trips = re.search(r'"known_trip_count":\{"n":"(\d+)"', rest)
                unsure = operation == "conditional" or (operation == "while" and not trips)
                repeats = int(trips[1]) if trips else 1
                for callee in _NAME.findall(" ".join(_CALLEES.findall(rest))):
                    yield from walk(callee, times * repeats, conditional or unsure)

    return tuple(found for found in walk(entry, 1, False) if found.replicas > 1)


def _parse(text: str) -> tuple[dict[str, dict[str, _Instruction]], str]:
    """Each computation's instructions by name, and the name of the entry."""
    computations: dict[str, dict[str, _Instruction]] = {}
    current: dict[str, _Instruction] = {}
    entry = None
    for line in text.splitlines():
        if header := _HEADER.match(line):
            current = computations[header[2]] = {}
            entry = header[2] if header[1] else entry
        elif instruction := _INSTRUCTION.match(line):
            current[instruction[1]] = _Instruction(*instruction.groups()[1:])
    if entry is None:
        raise ValueError("audit: this backend does not show its compiled program as HLO text.")
    return computations, entry


def _type_bytes(type_: str) -> int:
    """The size of an array type such as `f32[4,8]{1,0}`, or of a tuple of them."""
    bits = 0
    for width, shape in re.findall(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]", type_):
        bits += int(width or 8) * math.prod(int(size) for size in shape.split(",") if size)
    return -(-bits // 8)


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
    return devices
