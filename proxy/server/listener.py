"""The socket that clients connect to, and what happens on it before a request exists."""

import asyncio
import contextlib
import errno
import logging
import socket
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from aiohttp import StreamReader, web
from aiohttp.http import HttpProcessingError

from proxy.config.certificate import Certificate
from proxy.config.schema import Listen
from proxy.protocol import errors
from proxy.protocol.error_replies import as_http
from proxy.server.acceptor import Acceptor

BACKLOG = 4096
_MAX_HEADER_BYTES = 65_536
_MAX_TIMER_DELAY_S = 0.1

_HEAD_TIMEOUT = errors.bad_request(
    "request_head_timeout", "The request's headers came too slowly.", 408
)


def _is_our_error(record: logging.LogRecord) -> bool:
    """Filters out aiohttp's tracebacks for malformed requests, which quote the client's bytes."""
    error = record.exc_info and record.exc_info[1]
    return not isinstance(error, HttpProcessingError | web.RequestPayloadError)


_log = logging.getLogger("tokenlane.http")
_log.addFilter(_is_our_error)


class _Connection(web.RequestHandler):
    """A connection with a time limit on each request's head, and no work on a refused body.

    aiohttp has one limit for a head and for an idle connection, which has to be far longer.
    """

    head_timeout_s: Callable[[], float]
    _last_body: StreamReader | None = None
    _is_serving = _has_sent = _has_had_grace = _is_discarding = False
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
        if self._is_discarding:
            return
        is_between_requests = not self._is_serving and (
            self._last_body is None or self._last_body.is_eof()
        )
        self._has_sent = True
        if data and is_between_requests and self._head_due_at is None:
            self._expect_head()
        super().data_received(data)

    def note_request(self, body: StreamReader) -> None:
        self._is_serving, self._last_body, self._head_due_at = True, body, None
        self._has_had_grace = False

    async def finish_response(
        self, request: web.BaseRequest, response: web.StreamResponse, start_time: float | None
    ) -> tuple[web.StreamResponse, bool]:
        self._is_serving = False
        if not request.content.is_eof():
            # aiohttp reads on for a while, since unread bytes would reset the connection before
            # the client has the reply. It must not parse and decompress them too.
            self._is_discarding = True
            response.force_close()
        return await super().finish_response(request, response, start_time)

    def _expect_head(self) -> None:
        self._head_due_at = asyncio.get_running_loop().time() + self.head_timeout_s()
        if self._head_timer is None:
            self._check_head()

    def _check_head(self) -> None:
        """Closes a connection whose head is overdue. For speed, one timer serves many requests."""
        loop, self._head_timer = asyncio.get_running_loop(), None
        if self._head_due_at is None or self.transport is None:
            return
        if loop.time() > self._head_due_at + _MAX_TIMER_DELAY_S and not self._has_had_grace:
            # The loop ran late, so the head may be waiting unread.
            self._head_due_at, self._has_had_grace = loop.time() + self.head_timeout_s(), True
        if loop.time() < self._head_due_at:
            self._head_timer = loop.call_at(self._head_due_at, self._check_head)
            return
        if self._has_sent:
            self.transport.write(as_http(_HEAD_TIMEOUT))
        self.force_close()


class Listener(NamedTuple):
    acceptor: Acceptor
    runner: web.AppRunner

    @property
    def address(self) -> tuple[str, int]:
        host, port = self.acceptor.sockets[0].getsockname()[:2]
        return host, port

    async def close(self) -> None:
        self.acceptor.close()
        await self.runner.cleanup()


async def open_listener(
    app: web.Application,
    shortcut: Callable[[web.BaseRequest], Awaitable[web.StreamResponse] | None],
    settings: Listen,
    head_timeout_s: Callable[[], float],
    bound: socket.socket | None = None,
) -> Listener:
    """Starts listening. `shortcut` is offered each request before the app's router is."""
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
    by_router = runner.server.request_handler
    runner.server.request_handler = lambda request: shortcut(request) or by_router(request)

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
        certificate = Certificate(settings)
        sockets = [bound] if bound else _bind(settings)
    except OSError:
        await runner.cleanup()
        raise
    return Listener(Acceptor(sockets, new_connection, certificate), runner)


def create_server(address: tuple[Any, ...], family: int, reuse_port: bool = False) -> socket.socket:
    """A listening socket. On `::` it takes IPv4 too, as a pod's probes may use either."""
    is_dual = address[0] == "::" and socket.has_dualstack_ipv6()
    return socket.create_server(
        address, family=family, backlog=BACKLOG, reuse_port=reuse_port, dualstack_ipv6=is_dual
    )


def _bind(settings: Listen) -> list[socket.socket]:
    """A socket for each address of the host, leaving out those that this machine lacks."""
    found = socket.getaddrinfo(
        settings.host or None, settings.port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE
    )
    sockets, lacking = [], OSError("the host has no address")
    with contextlib.ExitStack() as on_failure:
        for family, *_, address in dict.fromkeys(found):
            try:
                listening = create_server(address, family)
            except OSError as error:
                if error.errno not in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT):
                    raise
                lacking = error
            else:
                sockets.append(on_failure.enter_context(listening))
        on_failure.pop_all()
    if not sockets:
        raise lacking
    return sockets
