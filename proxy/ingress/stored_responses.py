"""Remembers which backend holds each stored response, and whose it is."""

from typing import Protocol

from cachetools import LRUCache

from proxy.replicas.messages import Owner

_MAX_RESPONSES = 100_000


class SharedOwners(Protocol):
    """The same knowledge, as other replicas have it."""

    def share_owner(self, owner: Owner) -> None: ...

    async def find_owner(self, response_id: str) -> Owner | None: ...


class StoredResponses:
    def __init__(self) -> None:
        self.owners: LRUCache[str, Owner] = LRUCache(_MAX_RESPONSES)
        self.shared: SharedOwners | None = None

    def note(self, owner: Owner) -> None:
        if self.owners.get(owner.response_id) != owner:
            self.owners[owner.response_id] = owner
            if self.shared:
                self.shared.share_owner(owner)

    async def find(self, response_id: str) -> Owner | None:
        owner = self.owners.get(response_id)
        return await self.shared.find_owner(response_id) if self.shared and not owner else owner
