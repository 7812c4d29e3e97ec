"""Which backends an admin has drained, on whichever replica the order was given."""

import time
from collections.abc import Callable, Mapping

from backends.health import Health
from policies.scheduler.backend import Backend
from proxy.replicas.messages import Drain


class Drains:
    def __init__(self, health_of: Callable[[Backend], Health]) -> None:
        self._health_of = health_of
        self._backends: Mapping[str, Backend] = {}
        self._marks: dict[str, Drain] = {}

    def configure(self, backends: Mapping[str, Backend]) -> None:
        """A mark goes with its backend, and waits for one that is still to be discovered."""
        for name in self._backends.keys() - backends.keys():
            self._marks.pop(name, None)
        self._backends = backends
        for name in backends.keys() & self._marks.keys():
            self._health_of(backends[name]).set_draining(self._marks[name].is_draining)

    def marks(self) -> list[Drain]:
        return [mark for name, mark in self._marks.items() if name in self._backends]

    def order(self, backend: Backend) -> Drain:
        """Later than any that it has heard, whatever the clocks say."""
        last = self._marks.get(backend.name)
        unix_s = max(time.time(), last.unix_s + 0.001 if last else 0)
        self._marks[backend.name] = mark = Drain(backend.name, backend.is_draining, unix_s)
        return mark

    def hear(self, drain: Drain) -> None:
        if (last := self._marks.get(drain.backend)) is None or drain.unix_s > last.unix_s:
            self._marks[drain.backend] = drain
            if backend := self._backends.get(drain.backend):
                self._health_of(backend).set_draining(drain.is_draining)
