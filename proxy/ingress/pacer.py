"""Spreads a burst of new requests over several turns of the event loop."""

import asyncio
from collections import deque

_REQUESTS_PER_TURN = 32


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
