"""Work that runs beside the requests."""

import asyncio
from collections.abc import Coroutine


class Background:
    """Holds on to short tasks that nobody awaits, so that a shutdown can let them finish."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[None]] = set()

    def start(self, work: Coroutine[None, None, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def finish(self) -> None:
        await asyncio.gather(*self._tasks)
