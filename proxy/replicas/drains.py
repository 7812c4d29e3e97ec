"""Which backends an admin has drained, on whichever replica the order was given."""

import time
from collections.abc import Callable, Mapping

from backends.server import Server
from proxy.replicas.messages import Drain


class Drains:
    def __init__(self, set_draining: Callable[[Server, bool], None]) -> None:
        self._set_draining = set_draining
        self._servers: Mapping[str, Server] = {}
        self._marks: dict[str, Drain] = {}

    def configure(self, servers: Mapping[str, Server]) -> None:
        """A mark goes with its backend, and waits for one that is still to be discovered."""
        for name in self._servers.keys() - servers.keys():
            self._marks.pop(name, None)
        self._servers = servers
        for name in servers.keys() & self._marks.keys():
            self._set_draining(servers[name], self._marks[name].is_draining)

    def marks(self) -> list[Drain]:
        return [mark for name, mark in self._marks.items() if name in self._servers]

    def order(self, server: Server) -> Drain:
        """Later than any that it has heard, whatever the clocks say."""
        last = self._marks.get(server.name)
        unix_s = max(time.time(), last.unix_s + 0.001 if last else 0)
        self._marks[server.name] = mark = Drain(server.name, server.is_draining, unix_s)
        return mark

    def hear(self, drain: Drain) -> None:
        if (last := self._marks.get(drain.backend)) is None or drain.unix_s > last.unix_s:
            self._marks[drain.backend] = drain
            if server := self._servers.get(drain.backend):
                self._set_draining(server, drain.is_draining)
