"""The socket that clients connect to, and what happens on it before a request exists."""

import asyncio
import logging
import socket
import ssl
from collections.abc import Callable
from typing import Any, NamedTuple

from aiohttp import StreamReader, web
from aiohttp.http import HttpProcessingError

from proxy.config.schema import Listen
from proxy.lifecycle import errors
from proxy.relay.error_replies import as_http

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
    """A connection with a time limit on each request's head.

    aiohttp has one limit for that and for an idle connection, which has to be far longer.
    """

    head_timeout_s: Callable[[], float]
    _last_body: StreamReader | None = None
    _is_serving = _has_sent = False
    _head_due_at: float | None = None
    _head_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._expect_head()

    def connection_lost(self, exc: BaseException | None) -> None:
        if self._head_timer:
            self._head_timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        is_between_requests = not self._is_serving and (
            self._last_body is None or self._last_body.is_eof()
        )
        self._has_sent = True
        if data and is_between_requests and self._head_due_at is None:
            self._expect_head()
        super().data_received(data)

    def note_request(self, body: StreamReader) -> None:
        self._is_serving, self._last_body, self._head_due_at = True, body, None

    async def finish_response(self, *arguments: Any) -> tuple[web.StreamResponse, bool]:
        self._is_serving = False
        return await super().finish_response(*arguments)

    def _expect_head(self) -> None:
        self._head_due_at = asyncio.get_running_loop().time() + self.head_timeout_s()
        if self._head_timer is None:
            self._check_head()

    def _check_head(self) -> None:
        """One timer serves many requests, because setting one for each would cost more."""
        loop, self._head_timer = asyncio.get_running_loop(), None
        if self._head_due_at is None or self.transport is None:
            return
        if loop.time() < self._head_due_at:
            self._head_timer = loop.call_at(self._head_due_at, self._check_head)
            return
        if self._has_sent:
            self.transport.write(as_http(_HEAD_TIMEOUT))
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
    assert runner.server
    make_request = runner.server.request_factory

    def new_request(message: Any, body: StreamReader, connection: Any, *more: Any) -> Any:
        connection.note_request(body)
        return make_request(message, body, connection, *more)

    runner.server.request_factory = new_request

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
