"""The relay's connections to one backend. There is no cap: admission is the only limiter."""

import asyncio
import ssl
from collections.abc import Callable

from backends.address import Address
from backends.connection import Connection
from tracing.loop_watch import fair_timeout

# uvicorn, and so vLLM and SGLang, close a connection that has been idle for 5 s.
_MAX_IDLE_S = 3.0


class Pool:
    def __init__(self, address: Address, clock: Callable[[], float]) -> None:
        self.tls: ssl.SSLContext | None = None
        self._address = address
        self._clock = clock
        self._closed_read_at = 0.0
        self._open: set[Connection] = set()
        self._idle_since: dict[Connection, float] = {}

    def reuse(self) -> Connection | None:
        while self._idle_since:
            connection, idle_since = self._idle_since.popitem()
            if connection.is_reusable and self._clock() - idle_since < _MAX_IDLE_S:
                return connection
            connection.close()
        return None

    async def connect(self, timeout_s: float) -> Connection:
        async with fair_timeout(timeout_s):
            _, connection = await asyncio.get_running_loop().create_connection(
                self._new_connection, self._address.host, self._address.port, ssl=self.tls
            )
        if connection.is_open:
            self._open.add(connection)
        return connection

    def put_back(self, connection: Connection) -> None:
        if connection.is_reusable:
            connection.resume()
            self._idle_since[connection] = self._clock()
        else:
            connection.close()

    def has_read_since(self, moment: float) -> bool:
        return self._closed_read_at >= moment or any(each.read_at >= moment for each in self._open)

    def close_idle(self, max_idle_s: float = _MAX_IDLE_S) -> None:
        now = self._clock()
        for connection, idle_since in list(self._idle_since.items()):
            if now - idle_since >= max_idle_s:
                del self._idle_since[connection]
                connection.close()

    def _new_connection(self) -> Connection:
        return Connection(self._clock, self._forget)

    def _forget(self, connection: Connection) -> None:
        self._closed_read_at = max(self._closed_read_at, connection.read_at)
        self._open.discard(connection)
        self._idle_since.pop(connection, None)
