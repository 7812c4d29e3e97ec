"""Keeps a burst of requests from taking all memory, or from stalling the running streams."""

import asyncio
from collections import deque
from dataclasses import dataclass

_REQUESTS_PER_TURN = 32


@dataclass(slots=True)
class BodyMemory:
    size_bytes: int = 0


@dataclass(slots=True)
class Buffer:
    """One request's share of that memory."""

    memory: BodyMemory
    size_bytes: int = 0

    def grow(self, size_bytes: int, max_total_mb: float) -> bool:
        """Counts more bytes, and returns whether the total is still within the limit."""
        self.size_bytes += size_bytes
        self.memory.size_bytes += size_bytes
        return self.memory.size_bytes <= max_total_mb * 2**20

    def release(self) -> None:
        self.memory.size_bytes -= self.size_bytes
        self.size_bytes = 0


class Pacer:
    """Lets a few requests through in each turn of the loop, so running streams do not stall."""

    def __init__(self) -> None:
        self._num_left = _REQUESTS_PER_TURN
        self._waiting: deque[asyncio.Future[None]] = deque()

    async def wait_for_turn(self) -> None:
        if self._num_left:
            self._take()
        else:
            self._waiting.append(turn := asyncio.get_running_loop().create_future())
            await turn

    def _take(self) -> None:
        self._num_left -= 1
        if not self._num_left:
            asyncio.get_running_loop().call_soon(self._renew)

    def _renew(self) -> None:
        self._num_left = _REQUESTS_PER_TURN
        while self._waiting and self._num_left:
            if not (turn := self._waiting.popleft()).cancelled():
                turn.set_result(None)
                self._take()
