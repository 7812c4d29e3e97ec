"""Applies admins' changes from any replica: drains, changes of the fleet and cache resets."""

import logging
import time
from collections.abc import Callable, Iterable, Mapping

from msgspec import Struct
from msgspec.structs import replace

from backends.fleet import Fleet
from backends.health import Health
from backends.registry import Registration, Registry
from policies.scheduler.backend import Backend, ranks_by_name
from proxy.protocol.sealing import Sealer
from proxy.replicas.messages import AdminChange, CacheReset, Drain, Registered

# For this long after a start, a change may name a backend that has not been discovered yet.
_DISCOVERY_S = 60.0
log = logging.getLogger("tokenlane.redis")


class Drains:
    def __init__(self, health_of: Callable[[Backend], Health]) -> None:
        self._health_of = health_of
        self._backends: Mapping[str, list[Backend]] = {}
        self._latest: dict[str, Drain] = {}
        self._discovering_until = time.monotonic() + _DISCOVERY_S

    def configure(self, fleet: Iterable[Backend]) -> None:
        """Forgets the changes for removed backends, and applies those for newly found ones."""
        by_name = ranks_by_name(fleet)
        backends = {ranks[0].public_name: ranks for ranks in by_name.values()}
        for name in self._backends.keys() - backends.keys():
            self._latest.pop(name, None)
        self._backends = backends
        for name in backends.keys() & self._latest.keys():
            self._apply(self._latest[name])

    def changes(self) -> list[Drain]:
        """The latest change for each backend.

        Just after a start, it includes undiscovered backends, whose changes a save would erase.
        """
        is_starting = time.monotonic() < self._discovering_until
        return [
            drain for name, drain in self._latest.items() if is_starting or name in self._backends
        ]

    def new_change(self, backend: Backend, deadline_s: float | None = None) -> Drain:
        """Records the backend's drain state.

        The change is stamped later than any that is known, even if the clocks disagree.
        """
        last = self._latest.get(backend.public_name)
        unix_s = max(time.time(), last.unix_s + 0.001 if last else 0)
        drain = Drain(backend.public_name, backend.is_draining, unix_s, deadline_s)
        self._latest[backend.public_name] = drain
        return drain

    def receive(self, drain: Drain) -> None:
        if (last := self._latest.get(drain.backend)) is None or drain.unix_s > last.unix_s:
            self._latest[drain.backend] = drain
            self._apply(drain)

    def _apply(self, drain: Drain) -> None:
        left_s = drain.deadline_s and max(0.0, drain.unix_s + drain.deadline_s - time.time())
        for backend in self._backends.get(drain.backend, ()):
            self._health_of(backend).set_draining(drain.is_draining, left_s)


class SavedChanges(Struct):
    drains: list[Drain]
    workers: list[Registration] = []

    def as_messages(self) -> list[AdminChange]:
        return [*map(Registered, self.workers), *self.drains]


class FleetChanges:
    def __init__(
        self,
        fleet: Fleet,
        registry: Registry,
        configure_fleet: Callable[[], None],
        secrets: Callable[[], tuple[str, ...]],
    ) -> None:
        self.drains = Drains(fleet.health_of)
        self.registry = registry
        self.on_change: Callable[[], None] = lambda: None
        self._fleet = fleet
        self._configure_fleet = configure_fleet
        self._secrets = secrets

    def receive(self, changes: Iterable[AdminChange]) -> None:
        """Applies the changes that another replica has sent or saved."""
        has_changed = False
        for change in changes:
            if isinstance(change, CacheReset):
                self._fleet.forget_cache(change.backend)
            elif isinstance(change, Drain):
                self.drains.receive(change)
            elif self.registry.receive(opened := self._opened(change.registration)):
                has_changed = True
                if opened.sealed_key:
                    message = "the api_key of %s was stored under another secret; add it again"
                    log.error(message, opened.settings.display_name)
        if has_changed:
            self._configure_fleet()
        self.on_change()

    def saved(self) -> SavedChanges:
        return SavedChanges(self.drains.changes(), [*map(self.sealed, self.registry.changes)])

    def restore(self, saved: SavedChanges) -> None:
        self.receive(saved.as_messages())

    def sealed(self, change: Registration) -> Registration:
        """The change as it may leave this process, with any backend's key encrypted."""
        if not (change.settings.api_key and self._secrets()):
            return change
        sealed_key = self._sealer(change).seal(change.settings.api_key.encode())
        return replace(
            change, settings=replace(change.settings, api_key=None), sealed_key=sealed_key
        )

    def _opened(self, change: Registration) -> Registration:
        if not (key := change.sealed_key and self._sealer(change).open(change.sealed_key)):
            return change
        return replace(
            change, settings=replace(change.settings, api_key=key.decode()), sealed_key=b""
        )

    def _sealer(self, change: Registration) -> Sealer:
        """A key opens only for its own URL, so whoever can write to Redis cannot redirect it."""
        return Sealer(self._secrets(), f"api_key of {change.settings.address.root}")
