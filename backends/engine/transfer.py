"""What an engine needs in order to move a prompt's keys and values to another."""

from hashlib import blake2b
from typing import Protocol

from backends.engine.sequence import Sequence


class KvStore(Protocol):
    """The memory behind the blocks. `positions` count tokens along a sequence's `blocks`."""

    format: str
    """Equal for two engines only if each can use what the other has computed."""
    bytes_per_token: int

    async def read(self, blocks: list[int], positions: range) -> bytes:
        """May run beside a step, so the blocks must be ones that no step writes."""

    async def write(self, blocks: list[int], positions: range, data: bytes) -> None:
        """Never lands after a step that is planned later, even if it is cancelled."""


def prompt_digest(sequence: Sequence) -> str:
    salt = blake2b(sequence.cache_salt.encode()).digest()
    return blake2b(sequence.tokens[: sequence.num_prompt_tokens], key=salt).hexdigest()
