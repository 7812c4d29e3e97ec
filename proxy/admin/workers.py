"""How one worker reaches the others: over sockets in a folder that only its user can open."""

import asyncio
import contextlib
import logging
from ctypes import c_uint64
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import aiohttp
import msgspec
from yarl import URL

from proxy.replicas.fleet_changes import FleetChanges, SavedChanges

log = logging.getLogger("tokenlane")

_PULSE_INTERVAL_S = 0.5
_READ_WAIT_S, _CHANGE_WAIT_S = 1.0, 10.0
# A call outlasts the wait for it, since its answer shows that the worker is back.
_TIMEOUT = aiohttp.ClientTimeout(total=60)
SIBLING_WAIT_S = 1.5


@dataclass(eq=False)
class Worker:
    number: int
    num_workers: int
    folder: Path
    records_secret: int
    """The secret that all workers mix into hashes, so that prefixes match across their records."""
    pulse: c_uint64
    """A count in shared memory, which the worker raises for as long as its event loop runs."""
    _silent: set[int] = field(default_factory=set)
    _calls: dict[asyncio.Task[Any], int] = field(default_factory=dict)
    """The calls under way, with the number of the worker that each is to."""

    def socket_of(self, number: int) -> Path:
        return self.folder / f"{number}.sock"

    @property
    def last_good_config(self) -> Path:
        """The last config that was accepted.

        A new worker must start even if the file is refused.
        """
        return self.folder / "config"

    def keep_config(self, content: bytes) -> None:
        self._keep(self.last_good_config, content)

    def share_changes(self, changes: FleetChanges) -> None:
        """Takes on admins' changes from all workers, and keeps its own for later ones.

        Redis has them too, but it may be down when a worker is replaced.
        """
        for path in self.folder.glob("*.changes"):
            changes.restore(msgspec.msgpack.decode(path.read_bytes(), type=SavedChanges))
        own = self.folder / f"{self.number}.changes"
        changes.on_change = lambda: self._keep(own, msgspec.msgpack.encode(changes.saved()))

    def _keep(self, path: Path, content: bytes) -> None:
        draft = self.folder / f"{self.number}.draft"
        with contextlib.suppress(OSError):
            draft.write_bytes(content)
            draft.replace(path)

    async def show_life(self) -> None:
        while True:
            self.pulse.value += 1
            await asyncio.sleep(_PULSE_INTERVAL_S)

    async def ask_others(self, method: str, path: str, body: bytes = b"") -> dict[int, Any]:
        """The other workers' replies by number, without any that is stopped or restarting."""
        numbers = [number for number in range(self.num_workers) if number != self.number]
        replies = await asyncio.gather(*(self.ask(n, method, path, body) for n in numbers))
        return {n: reply for n, reply in zip(numbers, replies, strict=True) if reply is not None}

    async def ask(self, number: int, method: str, path: str, body: bytes = b"") -> Any:
        """A worker's reply, or None.

        Nobody waits for a silent worker until it has answered again.
        """
        is_silent = number in self._silent
        if is_silent and method == "GET" and number in self._calls.values():
            return None
        call = asyncio.create_task(self._call(number, method, path, body))
        self._calls[call] = number
        call.add_done_callback(self._calls.pop)
        if is_silent:
            return None
        await asyncio.wait([call], timeout=_READ_WAIT_S if method == "GET" else _CHANGE_WAIT_S)
        if call.done():
            return call.result()
        if number not in self._silent:
            log.warning("worker %d does not answer, and is left out until it does", number)
            self._silent.add(number)
        return None

    async def _call(self, number: int, method: str, path: str, body: bytes) -> Any:
        connector = aiohttp.UnixConnector(str(self.socket_of(number)))
        url = URL(f"http://worker{path}", encoded=True)
        with contextlib.suppress(aiohttp.ClientError, TimeoutError):
            async with (
                aiohttp.ClientSession(connector=connector, timeout=_TIMEOUT) as session,
                session.request(method, url, data=body or None) as reply,
            ):
                self._silent.discard(number)
                return msgspec.json.decode(await reply.read()) if reply.ok else None
        return None


async def ask_promptly(
    worker: Worker | None, path: str, wait_s: float = SIBLING_WAIT_S
) -> list[Any]:
    """Each sibling's reply, or None for one that gives none in time."""
    if worker is None:
        return []

    async def ask(number: int) -> Any:
        with contextlib.suppress(TimeoutError):
            return await asyncio.wait_for(worker.ask(number, "GET", path), wait_s)
        return None

    others = [number for number in range(worker.num_workers) if number != worker.number]
    return await asyncio.gather(*map(ask, others))
