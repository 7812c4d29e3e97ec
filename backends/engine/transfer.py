"""The interface through which a prompt's keys and values move between engines."""

from hashlib import blake2b
from typing import Protocol

from backends.engine.sequence import Sequence


class KvStore(Protocol):
    """The memory behind the blocks. `positions` count tokens along a sequence's `blocks`."""

    format: str
    """A label that two engines share only if each can use what the other has computed."""
    bytes_per_token: int

    async def read(self, blocks: list[int], positions: range) -> bytes:
        """Reads the positions. It may run during a step, so no step may write those blocks."""

    async def write(self, blocks: list[int], positions: range, data: bytes) -> None:
        """Writes the positions before any step that is planned later, even if it is cancelled."""


def prompt_digest(sequence: Sequence) -> str:
    salt = blake2b(sequence.cache_salt.encode()).digest()
    return blake2b(sequence.tokens[: sequence.num_prompt_tokens], key=salt).hexdigest()
