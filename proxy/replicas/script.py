"""One call of a Lua script, which Redis runs atomically."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple


class Script(NamedTuple):
    """A script and its arguments.

    The text is sent each time, so a flush or failover is harmless.
    """

    text: str
    keys: Sequence[str]
    arguments: Sequence[str | bytes | int]
    on_reply: Callable[[Any], None]
