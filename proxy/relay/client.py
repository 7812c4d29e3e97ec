"""Writes a backend's reply straight to the client's socket, so that it needs no task per token."""

import asyncio
import time
from collections.abc import Callable
from http.client import responses as reason_phrases

from aiohttp import HttpVersion11, web

from backends.connection import Headers
from proxy.relay.headers import reply_headers


class Client:
    def __init__(
        self,
        request: web.BaseRequest,
        transport: asyncio.Transport,
        own_headers: Callable[[], dict[str, str]],
    ) -> None:
        """`own_headers` gives those that the proxy adds to the reply."""
        self._own_headers = own_headers
        self._request = request
        self._protocol = request.protocol
        self._transport = transport
        self._is_chunked = False
        self._keeps_alive = request.keep_alive
        self.status: int | None = None
        """The status that the client has been sent, if any."""
        self.has_begun = False
        """Whether any of a backend's reply has been sent, after which there can be no retry."""
        self.has_ended = False
        self.sent_at = 0.0
        """When it was last sent anything, on `time.monotonic`. A shortcut's writes do not count."""
        self._corked: list[bytes] | None = None

    @property
    def has_left(self) -> bool:
        return self._transport.is_closing()

    @property
    def chunked_transport(self) -> asyncio.Transport | None:
        """The socket, if a ready-made HTTP chunk may be written to it."""
        return self._transport if self._is_chunked else None

    def close_after_reply(self) -> None:
        self._keeps_alive = False

    def start(self, status: int, headers: Headers, length: int | None, data: bytes) -> bool:
        """Begins a backend's reply, and returns whether the client is behind."""
        self.has_begun = True
        if self.status is not None:
            return self.write(data)
        self._write_head(status, reply_headers(headers, self._own_headers()), length, data)
        return self._protocol.writing_paused

    def heartbeat(self) -> None:
        """Sends a keep-alive comment. The first one makes the reply a stream with status 200."""
        if self.status is None:
            headers = reply_headers([(b"content-type", b"text/event-stream")], self._own_headers())
            self._write_head(200, headers, None, b"")
        self.write(b": keep-alive\n\n")

    def _write_head(self, status: int, headers: bytes, length: int | None, data: bytes) -> None:
        self.status = status
        if length is not None:
            headers += b"content-length: %d\r\n" % length
        elif self._request.version >= HttpVersion11:
            headers += b"transfer-encoding: chunked\r\n"
            self._is_chunked = True
            data = data and b"%x\r\n%b\r\n" % (len(data), data)
        else:
            self._keeps_alive = False
        headers += b"connection: keep-alive\r\n" if self._keeps_alive else b"connection: close\r\n"
        reason = reason_phrases.get(status, "").encode()
        self._put(b"HTTP/1.1 %d %b\r\n%b\r\n" % (status, reason, headers), data)

    def write(self, data: bytes) -> bool:
        """Returns whether the client is behind, in which case `catch_up` should follow."""
        if data:
            self._put(b"%x\r\n%b\r\n" % (len(data), data) if self._is_chunked else data)
        return self._protocol.writing_paused

    def end(self) -> None:
        self.has_ended = True
        if self._is_chunked:
            self._put(b"0\r\n\r\n")

    def cork(self) -> None:
        """Collects what is written until `uncork`, which sends it with one system call."""
        self._corked = []

    def uncork(self) -> None:
        parts, self._corked = self._corked, None
        if parts:
            self._put(*parts)

    def _put(self, *parts: bytes) -> None:
        if self._corked is not None:
            self._corked += parts
        elif not self._transport.is_closing():
            self._transport.writelines(parts)
            self.sent_at = time.monotonic()

    @property
    def has_unsent_bytes(self) -> bool:
        return not self.has_left and self._transport.get_write_buffer_size() > 0

    async def catch_up(self, stall_s: float) -> bool:
        """Waits until all is sent. Drops a client that takes nothing for `stall_s`."""
        transport = self._transport
        if self.has_left:
            return True
        low, high = transport.get_write_buffer_limits()
        transport.set_write_buffer_limits(0)
        sent = asyncio.ensure_future(self._request.writer.drain())
        try:
            while not sent.done():
                unsent_bytes = transport.get_write_buffer_size()
                await asyncio.wait([sent], timeout=stall_s)
                if not sent.done() and transport.get_write_buffer_size() >= unsent_bytes:
                    transport.abort()
                    return False
        finally:
            if not sent.cancel():
                sent.exception()  # a lost connection, which cancels the handler by itself
            if not self.has_left:
                transport.set_write_buffer_limits(high, low)
        return True

    def response(self) -> web.StreamResponse:
        """The response for aiohttp, which has nothing left to send.

        Unless `end` was called, the connection closes in mid-body, so the client sees an error.
        """
        return _AlreadySent(self._keeps_alive and self.has_ended)


class _AlreadySent(web.StreamResponse):
    def __init__(self, keeps_alive: bool) -> None:
        super().__init__()
        self._keeps_alive = keeps_alive

    @property
    def keep_alive(self) -> bool:
        return self._keeps_alive

    async def prepare(self, request: web.BaseRequest) -> None:
        pass

    async def write_eof(self, data: bytes = b"") -> None:
        pass
