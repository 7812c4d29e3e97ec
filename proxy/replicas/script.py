"""One call of a Lua script, which Redis runs atomically."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple


class Script(NamedTuple):
    """Sent whole each time, so it needs no SCRIPT command and outlives a flush or a failover."""

    text: str
    keys: Sequence[str]
    arguments: Sequence[str | bytes | int]
    on_reply: Callable[[Any], None]
