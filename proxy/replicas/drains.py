"""Tracks which backends an admin has drained, on any replica."""

import time
from collections.abc import Callable, Iterable, Mapping

from backends.health import Health
from policies.scheduler.backend import Backend, ranks_by_name
from proxy.replicas.messages import Drain

# For this long after a start, an order may name a backend that has not been discovered yet.
_DISCOVERY_S = 60.0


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
