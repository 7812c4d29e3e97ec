"""Stops taking requests, and lets those that are running end."""

import asyncio
import contextlib
import logging
import select
import socket

from proxy.config.schema import Timeouts
from proxy.waits import wait_at_most

log = logging.getLogger("tokenlane")

_POLL_S = 0.05
_MAX_BACKLOG_S = 1.0
# How long open connections get to send their next request before they are closed.
_LINGER_S = 0.2
_QUIET_S = 1.0


class Shutdown:
    def __init__(self) -> None:
        self.is_draining = self.is_refusing = False
        """A shutdown first fails /ready, and only then refuses requests."""
        self.is_handed_over = False
        """Whether a new process has the port. This one then serves what still reaches it."""
        self.cutoffs: set[asyncio.Timeout] = set()
        """A timeout around each request that is being served, by which it can be ended."""
        self._last_ended_at = 0.0

    @property
    def closes_connections(self) -> bool:
        return self.is_draining or self.is_handed_over

    def note_end(self, cutoff: asyncio.Timeout) -> None:
        self.cutoffs.discard(cutoff)
        if self.is_handed_over:
            self._last_ended_at = asyncio.get_running_loop().time()

    async def drain(self, timeouts: Timeouts, hurry: asyncio.Event) -> None:
        """Refuses new work and lets the rest end. What outlasts the limit gets an error."""
        if not self.is_handed_over:
            self.is_draining = True
            if delay_s := timeouts.drain_delay_s:
                log.info("no longer ready, but taking requests for %g s more", delay_s)
                await wait_at_most(hurry, delay_s)
            self.is_refusing = not self.is_handed_over
        drain_s, loop = timeouts.drain_s, asyncio.get_running_loop()
        log.info(
            "draining %d requests for up to %g s, or until a second signal",
            len(self.cutoffs),
            drain_s,
        )
        self._last_ended_at = loop.time()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(drain_s):
                while self._is_in_use(loop.time()) and not hurry.is_set():  # noqa: ASYNC110
                    await asyncio.sleep(_POLL_S)
        if self.cutoffs:
            log.warning("ending %d unfinished requests", len(self.cutoffs))
            self.is_refusing = True
            for cutoff in self.cutoffs:
                cutoff.reschedule(loop.time())

    def _is_in_use(self, now: float) -> bool:
        """Whether it is still serving.

        After a handover, open connections bring requests a while.
        """
        is_recent = self.is_handed_over and now < self._last_ended_at + _QUIET_S
        return is_recent or bool(self.cutoffs)


async def stop_accepting(sockets: list[socket.socket]) -> None:
    """Closes listening sockets without resetting a connection that the kernel has accepted."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_MAX_BACKLOG_S):
            while select.select(sockets, [], [], 0)[0]:  # noqa: ASYNC110
                await asyncio.sleep(0)
    close_listening(sockets)
    await asyncio.sleep(_LINGER_S)


def close_listening(sockets: list[socket.socket]) -> None:
    """Closes this process's copies of the sockets, and empties the list."""
    while sockets:
        asyncio.get_running_loop().remove_reader(sockets[-1].fileno())
        sockets.pop().close()
