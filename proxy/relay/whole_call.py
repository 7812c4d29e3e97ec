"""A call to a backend whose reply is for the proxy itself, and is read whole."""

import asyncio

from backends.connection import Connection, Headers
from proxy.protocol import errors
from proxy.protocol.errors import RequestError
from tracing.loop_watch import fair_timeout

_MAX_REPLY_BYTES = 16 << 20


class WholeCall:
    """Reads a whole reply. What has arrived stays in `body`, even if the caller is cancelled."""

    def __init__(self) -> None:
        self.body = bytearray()
        self._status = 0
        self._ended: asyncio.Future[RequestError | None] = (
            asyncio.get_running_loop().create_future()
        )

    async def run(
        self, connection: Connection, head: bytes, body: bytes, timeout_s: float
    ) -> RequestError | None:
        self._connection = connection
        connection.send(head, body, self)
        try:
            async with fair_timeout(timeout_s):
                return await self._ended or errors.from_backend_status(self._status)
        except TimeoutError:
            return errors.FIRST_BYTE_TIMEOUT

    # Called by the connection.

    def on_head(self, status: int, headers: Headers) -> None:
        self._status = status

    def on_body(self, data: bytes, now: float) -> None:
        self.body += data
        if len(self.body) > _MAX_REPLY_BYTES:
            self._connection.close()
            self._end(errors.BROKEN)

    def on_end(self) -> None:
        self._end(None)

    def on_broken(self) -> None:
        self._end(errors.STALE_SOCKET if self._connection.was_stale else errors.BROKEN)

    def _end(self, error: RequestError | None) -> None:
        if not self._ended.done():
            self._ended.set_result(error)
