"""The socket that clients connect to, and what happens on it before a request exists."""

import asyncio
import logging
import socket
import ssl
from collections.abc import Callable
from typing import Any, NamedTuple

from aiohttp import web
from aiohttp.http import HttpProcessingError

from proxy.config.schema import Listen
from proxy.lifecycle import errors

BACKLOG = 4096
_MAX_HEADER_BYTES = 65_536

_HEAD_TIMEOUT = errors.bad_request(
    "request_head_timeout", "The request's headers came too slowly.", 408
)


def _is_our_error(record: logging.LogRecord) -> bool:
    """aiohttp would log a malformed request with a traceback, and with the line that is wrong."""
    error = record.exc_info and record.exc_info[1]
    return not isinstance(error, HttpProcessingError | web.RequestPayloadError)


_log = logging.getLogger("tokenlane.http")
_log.addFilter(_is_our_error)


class _Connection(web.RequestHandler):
    """aiohttp has one limit for an idle connection and an unfinished head; this adds a second."""

    head_timeout_s: Callable[[], float]
    _head_timer: asyncio.TimerHandle | None = None

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if data and self._waiter and not self._waiter.done():
            if self._head_timer is None:
                self._head_timer = self._loop.call_later(self.head_timeout_s(), self._give_up)
        elif self._head_timer:
            self._head_timer.cancel()
            self._head_timer = None

    def _give_up(self) -> None:
        if self.transport:
            self.transport.write(errors.as_http(_HEAD_TIMEOUT))
            self.force_close()


class Listener(NamedTuple):
    server: asyncio.Server
    runner: web.AppRunner

    @property
    def address(self) -> tuple[str, int]:
        host, port = self.server.sockets[0].getsockname()[:2]
        return host, port

    async def close(self) -> None:
        self.server.close()
        await self.runner.cleanup()


async def open_listener(
    app: web.Application,
    settings: Listen,
    head_timeout_s: Callable[[], float],
    bound: socket.socket | None = None,
) -> Listener:
    runner, loop = (
        web.AppRunner(app, handler_cancellation=True, shutdown_timeout=1),
        asyncio.get_running_loop(),
    )
    await runner.setup()

    def new_connection() -> _Connection:
        assert runner.server
        connection = _Connection(
            runner.server,
            loop=loop,
            logger=_log,
            access_log=None,  # type: ignore[arg-type]
            max_field_size=_MAX_HEADER_BYTES,
        )
        connection.head_timeout_s = head_timeout_s
        return connection

    try:
        place: dict[str, Any] = {"host": settings.host, "port": settings.port}
        place = {"sock": bound} if bound else place
        tls = tls_context(settings)
        server = await loop.create_server(new_connection, ssl=tls, backlog=BACKLOG, **place)
    except OSError:
        await runner.cleanup()
        raise
    return Listener(server, runner)


def tls_context(settings: Listen) -> ssl.SSLContext | None:
    if settings.tls_cert_file is None:
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    # The empty password makes an encrypted key an error, where OpenSSL would prompt for it.
    context.load_cert_chain(settings.tls_cert_file, settings.tls_key_file, password="")
    return context
