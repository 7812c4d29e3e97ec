"""Applies admins' orders from any replica: drains, changes of the fleet and cache resets."""

import logging
from collections.abc import Callable, Iterable
from typing import TypeVar

from msgspec import Struct
from msgspec.structs import replace

from backends.fleet import Fleet
from backends.roster import Roster, WorkerOrder
from proxy.replicas.drains import Drains
from proxy.replicas.messages import CacheReset, Drain, Notice
from proxy.sealing import Sealer

log = logging.getLogger("tokenlane.redis")

_N = TypeVar("_N", bound=Notice)


class SavedOrders(Struct):
    drains: list[Drain]
    workers: list[WorkerOrder] = []


class Orders:
    def __init__(
        self,
        fleet: Fleet,
        roster: Roster,
        configure_fleet: Callable[[], None],
        secrets: Callable[[], tuple[str, ...]],
    ) -> None:
        self.drains = Drains(fleet.health_of)
        self.roster = roster
        self.on_change: Callable[[], None] = lambda: None
        self._fleet = fleet
        self._configure_fleet = configure_fleet
        self._secrets = secrets

    def receive(self, notices: Iterable[Notice]) -> bool:
        """Applies another replica's notices, and returns whether the roster changed."""
        has_changed = False
        for notice in notices:
            if isinstance(notice, CacheReset):
                self._fleet.forget_cache(notice.backend)
            elif self.roster.receive(order := self._opened(notice)):
                has_changed = True
                if order.sealed_key:
                    message = "the api_key of %s was stored under another secret; add it again"
                    log.error(message, order.settings.display_name)
        if has_changed:
            self._configure_fleet()
            self.on_change()
        return has_changed

    def saved(self) -> SavedOrders:
        return SavedOrders(self.drains.orders(), [*map(self.sealed, self.roster.orders)])

    def restore(self, saved: SavedOrders) -> None:
        self.receive(saved.workers)
        for drain in saved.drains:
            self.drains.receive(drain)
        self.on_change()

    def sealed(self, notice: _N) -> _N:
        """The notice as it may leave this process, with any backend's key encrypted."""
        if not (isinstance(notice, WorkerOrder) and notice.settings.api_key and self._secrets()):
            return notice
        sealed_key = self._sealer(notice).seal(notice.settings.api_key.encode())
        return replace(
            notice, settings=replace(notice.settings, api_key=None), sealed_key=sealed_key
        )

    def _opened(self, order: WorkerOrder) -> WorkerOrder:
        if not (key := order.sealed_key and self._sealer(order).open(order.sealed_key)):
            return order
        return replace(
            order, settings=replace(order.settings, api_key=key.decode()), sealed_key=b""
        )

    def _sealer(self, order: WorkerOrder) -> Sealer:
        """A key opens only for its own URL, so whoever can write to Redis cannot redirect it."""
        return Sealer(self._secrets(), f"api_key of {order.settings.address.root}")
