"""One HTTP/1.1 connection to a backend, which pushes a reply to its receiver as it arrives.

No task wakes for a token: the socket's callback runs the receiver directly.
"""

import asyncio
from collections.abc import Callable
from typing import Protocol, cast

import httptools

Headers = list[tuple[bytes, bytes]]

_MAX_HEAD_BYTES = 1 << 20


class Receiver(Protocol):
    def on_head(self, status: int, headers: Headers) -> None:
        """Receives the status and the headers, whose names are in lower case."""

    def on_body(self, data: bytes, now: float) -> None: ...

    def on_end(self) -> None: ...

    def on_broken(self) -> None: ...


class Shortcut(Protocol):
    """A fast path that can take reads before the HTTP parser sees them."""

    def take(self, data: bytes, now: float) -> bool:
        """Handles a read of whole chunks and returns True, or leaves it to the parser."""


class Connection(asyncio.Protocol):
    def __init__(
        self, clock: Callable[[], float], on_closed: Callable[["Connection"], None]
    ) -> None:
        self._clock = clock
        self._on_closed = on_closed
        self._receiver: Receiver | None = None
        self._parts: list[bytes] = []
        self.on_body = self._parts.append  # the parser calls this without entering Python
        self._parser = httptools.HttpResponseParser(self)
        self.is_complete = False
        """Whether the whole reply has been read."""
        self._may_reuse = False
        self._num_requests = 0
        self.read_at = 0.0
        self.shortcut: Shortcut | None = None
        """Is offered each read that starts a chunk. The receiver sets it, and a miss unsets it."""

    @property
    def is_open(self) -> bool:
        return not self._transport.is_closing()

    @property
    def is_reusable(self) -> bool:
        return self.is_complete and self._may_reuse and self.is_open

    @property
    def was_stale(self) -> bool:
        """Whether a break suggests that the backend closed this connection while it was idle."""
        return self._num_requests > 1 and not self._head_bytes

    def send(self, head: bytes, body: bytes, receiver: Receiver) -> None:
        self._receiver = receiver
        self._headers: Headers = []
        self._status = self._head_bytes = 0
        self._has_head = self.is_complete = self._ends_at_close = self._is_between_chunks = False
        self._num_requests += 1
        if self.is_open:
            self._transport.writelines((head, body))
        else:
            receiver.on_broken()

    def pause(self) -> None:
        if self.is_open:
            self._transport.pause_reading()

    def resume(self) -> None:
        if self.is_open:
            self._transport.resume_reading()

    def close(self) -> None:
        """Closes the socket, which makes the engine stop generating."""
        self._receiver = self.shortcut = None
        self._transport.abort()

    # Called by the event loop.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self.read_at = now = self._clock()
        if (shortcut := self.shortcut) and shortcut.take(data, now):
            return
        self.shortcut, receiver = None, self._receiver
        if receiver is None:
            self.close()
            return
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self._may_reuse = False
            self._transport.abort()
        if not self._has_head:
            self._head_bytes += len(data)
            if not self._status:
                if self._head_bytes > _MAX_HEAD_BYTES:
                    self._transport.abort()
                return
            self._has_head = True
            receiver.on_head(self._status, self._headers)
        if parts := self._parts:
            body = b"".join(parts)
            parts.clear()
            if self._receiver:
                receiver.on_body(body, now)
        # The parser does not report a partial chunk-size line, so check the bytes too.
        if self.is_complete or not (self._is_between_chunks and data.endswith(b"\n\r\n")):
            self.shortcut = None
        if self.is_complete and self._receiver:
            self._receiver = None
            # A backend that answered before reading the whole request would misread the rest.
            self._may_reuse &= not self._transport.get_write_buffer_size()
            receiver.on_end()

    def connection_lost(self, error: Exception | None) -> None:
        receiver, self._receiver = self._receiver, None
        del self._parser  # it refers back to this object
        self._on_closed(self)
        if receiver and self._ends_at_close and error is None:
            receiver.on_end()
        elif receiver:
            receiver.on_broken()

    # Called by the parser.

    def on_message_begin(self) -> None:
        if self.is_complete:
            raise ValueError("a second reply to one request")

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self._status:
            self._headers.append((name.lower(), value))

    def on_headers_complete(self) -> None:
        status = self._parser.get_status_code()
        if status < 200:
            self._headers.clear()
            return
        self._status = status
        self._may_reuse = self._parser.should_keep_alive()
        self._ends_at_close = not self._may_reuse and not any(
            name in (b"content-length", b"transfer-encoding") for name, _ in self._headers
        )

    def on_chunk_header(self) -> None:
        self._is_between_chunks = False

    def on_chunk_complete(self) -> None:
        self._is_between_chunks = True

    def on_message_complete(self) -> None:
        self.is_complete = self._status > 0
