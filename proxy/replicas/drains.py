"""Which backends an admin has drained, on whichever replica the order was given."""

import time
from collections.abc import Callable, Iterable, Mapping

from backends.health import Health
from policies.scheduler.backend import Backend, ranks_by_name
from proxy.replicas.messages import Drain

_DISCOVERY_S = 60.0


class Drains:
    def __init__(self, health_of: Callable[[Backend], Health]) -> None:
        self._health_of = health_of
        self._backends: Mapping[str, list[Backend]] = {}
        self._marks: dict[str, Drain] = {}
        self._discovering_until = time.monotonic() + _DISCOVERY_S

    def configure(self, fleet: Iterable[Backend]) -> None:
        """A mark goes with its backend, and waits for one that is still to be discovered."""
        backends = ranks_by_name(fleet)
        for name in self._backends.keys() - backends.keys():
            self._marks.pop(name, None)
        self._backends = backends
        for name in backends.keys() & self._marks.keys():
            self._apply(self._marks[name])

    def marks(self) -> list[Drain]:
        """With those of backends still to be discovered, which a save would otherwise erase."""
        is_starting = time.monotonic() < self._discovering_until
        return [mark for name, mark in self._marks.items() if is_starting or name in self._backends]

    def order(self, backend: Backend, deadline_s: float | None = None) -> Drain:
        """Later than any that it has heard, whatever the clocks say."""
        last = self._marks.get(backend.name)
        unix_s = max(time.time(), last.unix_s + 0.001 if last else 0)
        mark = Drain(backend.name, backend.is_draining, unix_s, deadline_s)
        self._marks[backend.name] = mark
        return mark

    def hear(self, drain: Drain) -> None:
        if (last := self._marks.get(drain.backend)) is None or drain.unix_s > last.unix_s:
            self._marks[drain.backend] = drain
            self._apply(drain)

    def _apply(self, drain: Drain) -> None:
        left_s = drain.deadline_s and max(0.0, drain.unix_s + drain.deadline_s - time.time())
        for backend in self._backends.get(drain.backend, ()):
            self._health_of(backend).set_draining(drain.is_draining, left_s)
