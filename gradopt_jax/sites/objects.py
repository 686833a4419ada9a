"""How objects are named and sealed in a store. This is a stored format.

    run                                     the model's shapes and the settings
    index/name.NAME.INCARNATION             who holds a name
    index/snapshot.ROUND                    the ledger after a round, once its state is complete
    index/wanted.ROUND                      a site needs a snapshot of this round or a later one
    states/ROUND.NAME.INCARNATION.PART      a snapshot's parameters and outer state
    posts/ROUND.NAME.INCARNATION.NUMBER.PART    a post's payload, by the round of its upload
    rounds/ROUND.join.NAME.INCARNATION      a site has joined
    rounds/ROUND.post.NAME.INCARNATION.NUMBER.UPLOADED.FINAL    a post is on offer
    rounds/ROUND.record                     the round's result

Each object is a tag, the format's number, a checksum of its key and its body, and the body. That is
JSON or the raw bytes of arrays, and never code.
"""

import json
import re
import struct
import zlib
from typing import Any

from gradopt_jax.sites.requests import Get, Steps

FORMAT = 1
RUN = "run"
_HEAD = struct.Struct("<4sII")
_TAG = b"gxs\0"
_OF_A_ROUND = re.compile(
    r"""states/ \d{9} \.[\w-]+ (\.\d+){2}
      | posts/  \d{9} \.[\w-]+ (\.\d+){3}
      | rounds/ \d{9} \.(record | join\.[\w-]+\.\d+ | post\.[\w-]+ (\.\d+){4})""",
    re.VERBOSE,
)


def key(folder: str, *fields: object) -> str:
    """Joins fields to a key. The first number is padded, so that keys sort by round."""
    first = next((i for i, x in enumerate(fields) if isinstance(x, int)), None)
    return f"{folder}/" + ".".join(
        f"{x:09d}" if i == first else str(x) for i, x in enumerate(fields)
    )


def fields(name: str) -> list[str]:
    return name.rpartition("/")[2].split(".")


def round_of(name: str) -> int | None:
    """Returns the round that a key starts with, or None for a file that no site has written."""
    return int(fields(name)[0]) if _OF_A_ROUND.fullmatch(name) else None


def sealed(name: str, body: bytes) -> bytes:
    return _HEAD.pack(_TAG, FORMAT, _checksum(name, FORMAT, body)) + body


def as_json(name: str, value: Any) -> bytes:
    return sealed(name, json.dumps(value, separators=(",", ":")).encode())


def read(name: str) -> Steps[bytes | None]:
    """Returns an object's body, or None if it is absent, cut short or corrupt."""
    data = yield Get(name)
    if data is None or len(data) < _HEAD.size:
        return None
    (tag, number, checksum), body = _HEAD.unpack_from(data), data[_HEAD.size :]
    if tag != _TAG or checksum != _checksum(name, number, body):
        return None
    if number > FORMAT:
        raise ValueError(
            f'"{name}" has format {number}, but this version of gradopt_jax reads only up to '
            f"{FORMAT}. Upgrade it on all sites."
        )
    return body


def read_json(name: str) -> Steps[Any]:
    body = yield from read(name)
    return None if body is None else json.loads(body)


def read_parts(names: list[str]) -> Steps[list[bytes] | None]:
    parts = []
    for name in names:
        if (body := (yield from read(name))) is None:
            return None
        parts.append(body)
    return parts


def _checksum(name: str, number: int, body: bytes) -> int:
    return zlib.crc32(body, zlib.crc32(f"{number} {name}".encode()))
