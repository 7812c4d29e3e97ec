"""How one worker reaches the others: over sockets in a folder that only its user can open."""

import asyncio
import contextlib
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp
import msgspec

_TIMEOUT = aiohttp.ClientTimeout(total=10)


class Worker(NamedTuple):
    number: int
    num_workers: int
    folder: Path
    records_secret: int
    """The same for all, so that a prefix is recognised across their records."""

    def socket_of(self, number: int) -> Path:
        return self.folder / f"{number}.sock"

    @property
    def last_good_config(self) -> Path:
        """For a replacement, which must start even while the file is refused."""
        return self.folder / "config"

    def keep_config(self, content: bytes) -> None:
        draft = self.folder / f"config.{self.number}"
        with contextlib.suppress(OSError):
            draft.write_bytes(content)
            draft.replace(self.last_good_config)

    async def ask_others(self, method: str, path: str) -> dict[int, Any]:
        """One that is being replaced is left out."""
        numbers = [number for number in range(self.num_workers) if number != self.number]
        replies = await asyncio.gather(*(self.ask(number, method, path) for number in numbers))
        return {n: reply for n, reply in zip(numbers, replies, strict=True) if reply is not None}

    async def ask(self, number: int, method: str, path: str) -> Any:
        connector = aiohttp.UnixConnector(str(self.socket_of(number)))
        with contextlib.suppress(aiohttp.ClientError, TimeoutError):
            async with (
                aiohttp.ClientSession(connector=connector, timeout=_TIMEOUT) as session,
                session.request(method, f"http://worker{path}", raise_for_status=True) as reply,
            ):
                return msgspec.json.decode(await reply.read())
        return None
