"""Passes the listening sockets from a running proxy to the one that replaces it.

Both then hold the same sockets, so no connection is refused or lost between them. The old one
sends them over a Unix socket, and goes on accepting until the new one answers that it is ready.
If the new one fails to start, nothing has changed.
"""

import asyncio
import contextlib
import logging
import os
import socket
import struct
from collections.abc import Callable
from pathlib import Path

from proxy.config.reader import ConfigError
from proxy.config.schema import Listen

log = logging.getLogger("tokenlane")

_MAX_SOCKETS = 253  # what Linux passes in one message
_TIMEOUT_S = 10.0
_CREDENTIALS = struct.Struct("iII")  # a process, its user and its group
_KEY = "listen.handover_socket"


class Handover:
    def __init__(self, settings: Listen, num_workers: int) -> None:
        self._settings = settings
        self._path = Path(settings.handover_socket or "")
        self._num_workers = num_workers
        self._predecessor: socket.socket | None = None
        self._control = socket.socket(socket.AF_UNIX)
        # It gets its real name only when this process is ready.
        self._draft = self._path.with_name(f".{os.getpid()}")

    @property
    def has_predecessor(self) -> bool:
        return self._predecessor is not None

    def inherit(self) -> list[socket.socket]:
        """A socket for each worker from the proxy that is running, or none if none is."""
        try:
            if self._path.exists() and not self._path.is_socket():
                raise ConfigError(_KEY, f"{self._path} exists, and is not a socket")
            sockets = self._receive()
            if sockets:
                self._check(sockets)
            self._draft.unlink(missing_ok=True)
            self._control.bind(str(self._draft))
            self._draft.chmod(0o600)
        except OSError as error:
            raise ConfigError(_KEY, f"{self._path}: {error.strerror or error}") from None
        return [sockets[n % len(sockets)] for n in range(self._num_workers)] if sockets else []

    def take_over(
        self, sockets: list[socket.socket], on_handed_over: Callable[[], None]
    ) -> "asyncio.Task[None]":
        """Tells the old process to drain. The task waits for this one's own successor."""
        self._control.listen()
        self._control.setblocking(False)
        self._draft.replace(self._path)
        if self._predecessor:
            with self._predecessor, contextlib.suppress(OSError):
                self._predecessor.sendall(b"ready")
            log.info("took the port over from the running proxy")
        return asyncio.create_task(self._offer(sockets, on_handed_over))

    def _receive(self) -> list[socket.socket]:
        connection = socket.socket(socket.AF_UNIX)
        connection.settimeout(_TIMEOUT_S)
        try:
            connection.connect(str(self._path))
        except (FileNotFoundError, ConnectionRefusedError):
            connection.close()
            return []
        if not _is_trusted(connection):
            connection.close()
            raise ConfigError(_KEY, f"{self._path} belongs to a process of another user")
        _, descriptors, *_ = socket.recv_fds(connection, 1, _MAX_SOCKETS)
        self._predecessor = connection
        return [socket.socket(fileno=each) for each in descriptors]

    def _check(self, sockets: list[socket.socket]) -> None:
        host, port = sockets[0].getsockname()[:2]
        wanted = socket.getaddrinfo(self._settings.host, self._settings.port or port)
        if (host, port) not in [address[:2] for *_, address in wanted]:
            raise ConfigError(_KEY, f"the proxy that has this socket listens on {host}:{port}")
        if len(sockets) > self._num_workers:
            message = f"the running proxy has {len(sockets)} workers, and an upgrade needs as many"
            raise ConfigError(_KEY, message)

    async def _offer(
        self, sockets: list[socket.socket], on_handed_over: Callable[[], None]
    ) -> None:
        loop, answer = asyncio.get_running_loop(), b""
        with self._control:
            while not answer:
                try:
                    successor, _ = await loop.sock_accept(self._control)
                    with successor:
                        descriptors = dict.fromkeys(each.fileno() for each in sockets)
                        socket.send_fds(successor, [b"+"], list(descriptors))
                        answer = await loop.sock_recv(successor, 16)
                except OSError as error:
                    log.warning("the port was not handed over: %s", error.strerror)
                    await asyncio.sleep(1)
        log.info("a new process has taken the port over")
        on_handed_over()


def tell_systemd_ready() -> None:
    """Ends `systemctl start` for a unit of Type=notify, so that an upgrade's next step can run."""
    if not (address := os.environ.get("NOTIFY_SOCKET")):
        return
    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
            sender.sendto(b"READY=1", "\0" + address[1:] if address[0] == "@" else address)
    except OSError as error:
        log.warning("systemd cannot be told that the proxy is ready: %s", error)


def _is_trusted(connection: socket.socket) -> bool:
    """Whether the process at the other end is root's or this user's.

    In a folder that others can write to, anyone could offer a listening socket that they keep too.
    """
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    _, user, _ = _CREDENTIALS.unpack(credentials)
    return user in (0, os.geteuid())
