"""Stops taking requests, and lets those that are running end."""

import asyncio
import contextlib
import logging

from proxy.config.schema import Timeouts
from proxy.waits import wait_at_most

log = logging.getLogger("tokenlane")

_POLL_S = 0.05


class Shutdown:
    def __init__(self) -> None:
        self.is_draining = self.is_refusing = False
        """A shutdown first fails /ready, and only then refuses requests."""
        self.cutoffs: set[asyncio.Timeout] = set()
        """A timeout around each request that is being served, by which it can be ended."""

    async def drain(self, timeouts: Timeouts, hurry: asyncio.Event) -> None:
        """Refuses new work and lets the rest end. What outlasts the limit gets an error."""
        self.is_draining = True
        if delay_s := timeouts.drain_delay_s:
            log.info("no longer ready, but taking requests for %g s more", delay_s)
            await wait_at_most(hurry, delay_s)
        self.is_refusing = True
        drain_s, loop = timeouts.drain_s, asyncio.get_running_loop()
        log.info(
            "draining %d requests for up to %g s, or until a second signal",
            len(self.cutoffs),
            drain_s,
        )
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(drain_s):
                while self.cutoffs and not hurry.is_set():  # noqa: ASYNC110
                    await asyncio.sleep(_POLL_S)
        if self.cutoffs:
            log.warning("ending %d unfinished requests", len(self.cutoffs))
            for cutoff in self.cutoffs:
                cutoff.reschedule(loop.time())
            await asyncio.sleep(_POLL_S)
