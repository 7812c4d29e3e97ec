"""Shares which backend holds each stored response, so that any replica can continue it."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Iterable, MutableMapping

from proxy.replicas.link import BATCH_INTERVAL_S, LINK_ERRORS, Entry, Link
from proxy.replicas.messages import Owner

_TTL_S = 7 * 24 * 3600
_MAX_RESPONSE_ID_LENGTH = 256
_MAX_LOOKUPS = 8  # or a burst of them could use up the pool of connections
_MAX_UNSAVED = 10_000


class Owners:
    """Publishes each owner to the running replicas, and stores it for those that start later."""

    def __init__(self, link: Link, known: MutableMapping[str, Owner]) -> None:
        self._link = link
        self._known = known
        self._unsaved: deque[Entry] = deque(maxlen=_MAX_UNSAVED)
        self._lookups = asyncio.Semaphore(_MAX_LOOKUPS)

    def share_owner(self, owner: Owner) -> None:
        self._unsaved.append(Entry(("owner", owner.response_id), owner, _TTL_S))
        self._link.enqueue(owner)

    async def find_owner(self, response_id: str) -> Owner | None:
        """Looks up a response that is older than this replica, or whose message is on its way."""
        await asyncio.sleep(4 * BATCH_INTERVAL_S)
        async with self._lookups:
            is_missing = self._known.get(response_id) is None and self._link.is_connected
            if is_missing and len(response_id) <= _MAX_RESPONSE_ID_LENGTH:
                with contextlib.suppress(*LINK_ERRORS, ValueError):
                    if owner := await self._link.load(Owner, "owner", response_id):
                        self._known[response_id] = owner
        return self._known.get(response_id)

    def receive(self, owner: Owner) -> None:
        self._known[owner.response_id] = owner

    def unsaved(self) -> list[Entry]:
        return list(self._unsaved)

    def mark_saved(self, entries: Iterable[Entry]) -> None:
        """Drops entries that `unsaved` gave. Newer ones may have pushed some out already."""
        for entry in entries:
            if self._unsaved and self._unsaved[0] is entry:
                self._unsaved.popleft()
