"""A TCP relay in front of a real server, which breaks streams as that server's death would."""

import asyncio
import contextlib
from urllib.parse import urlsplit


class Cutter:
    def __init__(self, url, cuts):
        """Each stream takes a number off the list `cuts`, and is cut after that many events."""
        self._target, self._cuts = urlsplit(url), cuts
        self._pumps = set()

    async def start(self):
        self._server = await asyncio.start_server(self._serve, "127.0.0.1", 0)
        self.url = f"http://127.0.0.1:{self._server.sockets[0].getsockname()[1]}"

    async def stop(self):
        self._server.close()
        for pump in self._pumps:
            pump.cancel()

    async def _serve(self, from_proxy, to_proxy):
        from_server, to_server = await asyncio.open_connection(
            self._target.hostname, self._target.port, limit=2**24
        )
        pumps = [self._requests(from_proxy, to_server), self._replies(from_server, to_proxy)]
        self._pumps.update(pumps := set(map(asyncio.create_task, pumps)))
        await asyncio.wait(pumps, return_when=asyncio.FIRST_COMPLETED)
        for pump in pumps:
            pump.cancel()
        to_server.close()
        to_proxy.close()

    async def _requests(self, reader, writer):
        with contextlib.suppress(ConnectionError):
            while data := await reader.read(65_536):
                writer.write(data)

    async def _replies(self, reader, writer):
        num_left = None
        with contextlib.suppress(ConnectionError):
            while data := await reader.read(65_536):
                if b"text/event-stream" in data:
                    num_left = self._cuts.pop(0) if self._cuts else None
                if num_left is not None:
                    *events, _ = data.split(b"\n\n")
                    if len(events) >= num_left:
                        writer.write(b"".join(event + b"\n\n" for event in events[:num_left]))
                        return
                    num_left -= len(events)
                writer.write(data)
