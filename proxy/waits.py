"""A wait for which running out of time is no error."""

import asyncio
import contextlib


async def wait_at_most(event: asyncio.Event, limit_s: float) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(limit_s):
            await event.wait()
