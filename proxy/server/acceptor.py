"""Accepts connections, and answers 503 to those for which there is no file descriptor.

The event loop's own server would close those unanswered, which a client sees as a reset.
"""

import asyncio
import contextlib
import errno
import logging
import os
import socket
from collections.abc import Callable
from typing import cast

from proxy.config.certificate import Certificate
from proxy.protocol import errors
from proxy.protocol.error_replies import as_http

log = logging.getLogger("tokenlane")

_OUT_OF_FILES = (errno.EMFILE, errno.ENFILE)
_NUM_SPARE_FILES = 16
_PAUSE_S = 0.01
_MAX_REFUSAL_S = 1.0
_WARNING_INTERVAL_S = 10.0


class Acceptor:
    def __init__(
        self,
        sockets: list[socket.socket],
        new_connection: Callable[[], asyncio.Protocol],
        certificate: Certificate,
    ) -> None:
        self.sockets = sockets
        self._new_connection = new_connection
        self._certificate = certificate
        self._loop = asyncio.get_running_loop()
        self._handshakes: set[asyncio.Task[None]] = set()
        self._spare_files: list[int] = []
        self._warned_at = float("-inf")
        self._is_closed = False
        self._take_spare_files()
        for listening in sockets:
            listening.setblocking(False)
            self._watch(listening)

    def close(self) -> None:
        if self._is_closed:
            return
        self._is_closed = True
        for listening in self.sockets:
            self._loop.remove_reader(listening.fileno())
            listening.close()
        for handshake in self._handshakes:
            handshake.cancel()
        while self._spare_files:
            os.close(self._spare_files.pop())

    def _watch(self, listening: socket.socket) -> None:
        if not self._is_closed:
            self._loop.add_reader(listening.fileno(), self._accept, listening)

    def _accept(self, listening: socket.socket) -> None:
        """Takes one connection in each turn of the loop, so that a burst stalls no stream."""
        if len(self._spare_files) < _NUM_SPARE_FILES:
            self._take_spare_files()
        try:
            self._start(listening.accept()[0], self._new_connection)
        except (BlockingIOError, ConnectionError):
            pass
        except OSError as error:
            self._warn(error)
            if error.errno in _OUT_OF_FILES and self._spare_files:
                os.close(self._spare_files.pop())
                with contextlib.suppress(OSError):
                    self._start(listening.accept()[0], lambda: _Refusal(self._take_spare_files))
            else:
                # The rest wait in the kernel's backlog.
                self._loop.remove_reader(listening.fileno())
                self._loop.call_later(_PAUSE_S, self._watch, listening)

    def _start(self, accepted: socket.socket, protocol: Callable[[], asyncio.Protocol]) -> None:
        task = self._loop.create_task(self._connect(accepted, protocol))
        self._handshakes.add(task)
        task.add_done_callback(self._handshakes.discard)

    async def _connect(
        self, accepted: socket.socket, protocol: Callable[[], asyncio.Protocol]
    ) -> None:
        tls = self._certificate.context()
        try:
            await self._loop.connect_accepted_socket(protocol, accepted, ssl=tls)
        except OSError:  # the client has left, or has failed the TLS handshake
            accepted.close()

    def _take_spare_files(self) -> None:
        with contextlib.suppress(OSError):
            while len(self._spare_files) < _NUM_SPARE_FILES and not self._is_closed:
                self._spare_files.append(os.open(os.devnull, os.O_RDONLY))

    def _warn(self, error: OSError) -> None:
        if (now := self._loop.time()) >= self._warned_at + _WARNING_INTERVAL_S:
            self._warned_at = now
            log.warning("new connections are being turned away: %s", error.strerror)


class _Refusal(asyncio.Protocol):
    """Answers 503, and reads on until the client closes, since unread bytes would cause a reset."""

    def __init__(self, on_closed: Callable[[], None]) -> None:
        self._on_closed = on_closed
        self._has_answered = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._timer = asyncio.get_running_loop().call_later(_MAX_REFUSAL_S, self._transport.abort)

    def data_received(self, data: bytes) -> None:
        if not self._has_answered:
            self._has_answered = True
            self._transport.write(as_http(errors.OUT_OF_SOCKETS))

    def connection_lost(self, error: Exception | None) -> None:
        self._timer.cancel()
        asyncio.get_running_loop().call_soon(self._on_closed)  # the socket is closed by then
