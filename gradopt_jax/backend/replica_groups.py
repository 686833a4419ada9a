"""Reads which devices take part in a collective together, in each of the forms that XLA prints."""

import json
import math
import re

import numpy as np

from gradopt_jax.backend.hlo import Instruction


def of(instruction: Instruction, devices: int) -> list[list[int]]:
    """Returns the groups, or for a permutation the pairs of sender and receiver."""
    found = re.search(r"(?:replica_groups|source_target_pairs)=(.*)", instruction.rest)
    if found is None or (text := found[1]).startswith("{}"):
        return [list(range(devices))]
    if listed := re.match(r"\{\{.*?\}\}", text):
        return json.loads(listed[0].replace("{", "[").replace("}", "]"))
    if reshaped := re.match(r"\[\d+,(\d+)\]<=(\[[\d,]+\](?:T\([\d,]+\))?)", text):
        return _counted(reshaped[2]).reshape(-1, int(reshaped[1])).tolist()
    if meshed := re.match(r"mesh\[(.*?)\](?:,? ?device_ids=([^{]*))? ?\{(.*?)\}", text):
        return _along_axes(*meshed.groups())
    raise ValueError(f"audit: it cannot read replica_groups={text[:60]}. Try an older JAX.")


def _numbers(text: str) -> list[int]:
    return list(map(int, re.findall(r"\d+", text)))


def _counted(text: str) -> np.ndarray:
    """Returns the numbers that `[2,4]T(1,0)` stands for: a range, reshaped and transposed."""
    shape, _, order = map(_numbers, text.partition("T"))
    return np.arange(math.prod(shape)).reshape(shape).transpose(order or range(len(shape))).ravel()


def _along_axes(mesh: str, order: str | None, used: str) -> list[list[int]]:
    """Returns the groups along axes of a mesh. `'x':(2)4` is the 4 in x as `[2, 4, -1]`."""
    sizes = {name: int(size) for name, size in re.findall(r"'(.*?)'=(\d+)", mesh)}
    count = math.prod(sizes.values())
    ids = np.arange(count)
    if order:
        ids = _counted(order[order.rindex("[") :]) if "[" in order else np.array(_numbers(order))
    places = dict(
        zip(sizes, np.unravel_index(np.arange(count), tuple(sizes.values())), strict=True)
    )
    within = []
    for name, before, size in re.findall(r"'(.*?)'(?::\((\d+)\)(\d+))?", used):
        length = int(size or sizes[name])
        stride = sizes[name] // (int(before or 1) * length)
        within.append((length, places[name] // stride % length))
        places[name] = places[name] - within[-1][1] * stride
    order_of_devices = np.lexsort([*places.values(), *(x for _, x in within)][::-1])
    return ids[order_of_devices].reshape(-1, math.prod(x for x, _ in within)).tolist()
