"""Applies admins' orders from any replica: drains, changes of the fleet and cache resets."""

import logging
import time
from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar

from msgspec import Struct
from msgspec.structs import replace

from backends.fleet import Fleet
from backends.health import Health
from backends.roster import Roster, WorkerOrder
from policies.scheduler.backend import Backend, ranks_by_name
from proxy.protocol.sealing import Sealer
from proxy.replicas.messages import CacheReset, Drain, Notice

# For this long after a start, an order may name a backend that has not been discovered yet.
_DISCOVERY_S = 60.0
log = logging.getLogger("tokenlane.redis")

_N = TypeVar("_N", bound=Notice)


class Drains:
    def __init__(self, health_of: Callable[[Backend], Health]) -> None:
        self._health_of = health_of
        self._backends: Mapping[str, list[Backend]] = {}
        self._latest: dict[str, Drain] = {}
        self._discovering_until = time.monotonic() + _DISCOVERY_S

    def configure(self, fleet: Iterable[Backend]) -> None:
        """Forgets the orders for removed backends, and applies those for newly found ones."""
        backends = ranks_by_name(fleet)
        for name in self._backends.keys() - backends.keys():
            self._latest.pop(name, None)
        self._backends = backends
        for name in backends.keys() & self._latest.keys():
            self._apply(self._latest[name])

    def orders(self) -> list[Drain]:
        """The latest order for each backend.

        Just after a start, it includes undiscovered backends, whose orders a save would erase.
        """
        is_starting = time.monotonic() < self._discovering_until
        return [
            drain for name, drain in self._latest.items() if is_starting or name in self._backends
        ]

    def new_order(self, backend: Backend, deadline_s: float | None = None) -> Drain:
        """Records the backend's drain state.

        The order is stamped later than any that is known, even if the clocks disagree.
        """
        last = self._latest.get(backend.name)
        unix_s = max(time.time(), last.unix_s + 0.001 if last else 0)
        drain = Drain(backend.name, backend.is_draining, unix_s, deadline_s)
        self._latest[backend.name] = drain
        return drain

    def receive(self, drain: Drain) -> None:
        if (last := self._latest.get(drain.backend)) is None or drain.unix_s > last.unix_s:
            self._latest[drain.backend] = drain
            self._apply(drain)

    def _apply(self, drain: Drain) -> None:
        left_s = drain.deadline_s and max(0.0, drain.unix_s + drain.deadline_s - time.time())
        for backend in self._backends.get(drain.backend, ()):
            self._health_of(backend).set_draining(drain.is_draining, left_s)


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
