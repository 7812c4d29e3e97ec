"""Runs the work that goes on beside the requests, so that none of it can fail in silence."""

import asyncio
import logging
import math
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine

log = logging.getLogger("tokenlane")

_FIRST_PAUSE_S, _MAX_PAUSE_S = 0.1, 5.0
_LOG_INTERVAL_S = 60.0

failure_counts: Counter[str] = Counter()
"""How often each kind of task has failed in this process."""


def supervise(kind: str, work: Callable[[], Awaitable[None]], of: str = "") -> asyncio.Task[None]:
    """Starts a long-lived task. After an error it is logged, counted and started again.

    `kind` becomes a metric's label, and `of` names the task's subject in the log.
    """
    failure_counts.setdefault(kind, 0)
    name = f"{kind} of {of}" if of else kind
    return asyncio.create_task(_keep_running(kind, name, work), name=name)


async def _keep_running(kind: str, name: str, work: Callable[[], Awaitable[None]]) -> None:
    pause_s, logged_at = _FIRST_PAUSE_S, -math.inf
    while True:
        started_at = time.monotonic()
        try:
            return await work()
        # Awaiting something that another task has cancelled raises CancelledError too.
        except (Exception, asyncio.CancelledError):
            if is_cancelled():
                raise
            failure_counts[kind] += 1
            if (now := time.monotonic()) - logged_at > _LOG_INTERVAL_S:
                logged_at = now
                log.exception("the task %s failed, and is started again", name)
        if now - started_at > _MAX_PAUSE_S:
            pause_s = _FIRST_PAUSE_S
        await asyncio.sleep(pause_s)
        pause_s = min(2 * pause_s, _MAX_PAUSE_S)


def is_cancelled() -> bool:
    """Whether the current task has been asked to stop, even if a library swallowed the request."""
    return (task := asyncio.current_task()) is not None and task.cancelling() > 0


class Background:
    """Holds short tasks that nobody awaits, so that a shutdown can let them finish."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[None]] = set()

    def start(self, work: Coroutine[None, None, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._note_end)
        return task

    def cancel(self) -> list[asyncio.Task[None]]:
        for task in self._tasks:
            task.cancel()
        return list(self._tasks)

    async def finish(self) -> None:
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _note_end(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            failure_counts["background"] += 1
            log.error("a background task failed", exc_info=error)
