"""What the protocol asks of a store. It yields these, and is sent the answers.

Whoever runs it repeats a request until the store answers, so the protocol sees no error. A request
may therefore take effect twice.
"""

from collections.abc import Generator
from typing import Any, NamedTuple, TypeVar


class Get(NamedTuple):
    """The answer is the object's bytes, or None."""

    key: str


class Put(NamedTuple):
    key: str
    data: bytes


class Create(NamedTuple):
    """Writes the object if its key is absent, atomically. The answer is whether it did."""

    key: str
    data: bytes


class List(NamedTuple):
    """The answer is the keys in a folder that sort `after` a text."""

    folder: str
    after: str = ""


class Delete(NamedTuple):
    keys: list[str]


class Pause(NamedTuple):
    seconds: float


Request = Get | Put | Create | List | Delete | Pause
Result = TypeVar("Result")
Steps = Generator[Request, Any, Result]
"""A part of the protocol, which is run with `yield from`."""
