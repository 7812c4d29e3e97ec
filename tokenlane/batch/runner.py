"""Sends a batch's requests, as many at a time as the server takes."""

import asyncio
import contextlib
import random
import time
from collections.abc import Callable
from itertools import count

import aiohttp
import msgspec

from backends.address import Address
from tokenlane.batch.files import BatchError, BatchFiles, BatchRequest, BatchResponse, InputLine
from tokenlane.lab.jobs import LabError
from tracing.retry_after import retry_after_s

_FIRST_WINDOW, _MAX_WINDOW = 32, 4096
_GROW_EVERY_S, _CAREFUL_GROWTH = 0.5, 1.05
_MAX_BYTES_IN_FLIGHT = 256 << 20
_MAX_FAULTS = 6
_FIRST_BACKOFF_S, _MAX_BACKOFF_S = 0.5, 15.0
# For this long the server may be away, or may refuse everything beyond the pause that it asked for.
_MAX_OUTAGE_S, _MAX_REFUSING_S = 120.0, 900.0
_TIMEOUT = aiohttp.ClientTimeout(sock_connect=30, sock_read=4 * 3600)


class Window:
    """How many requests may be open. It doubles until the server pushes back, and then creeps."""

    def __init__(self) -> None:
        self.size: float = _FIRST_WINDOW
        self.paused_until = 0.0
        self._growth, self._changed_at, self._shrunk_at = 2.0, time.monotonic(), 0.0

    def grow(self) -> None:
        if (now := time.monotonic()) - max(self._changed_at, self.paused_until) >= _GROW_EVERY_S:
            self.size, self._changed_at = min(self._growth * self.size, _MAX_WINDOW), now

    def push_back(self, sent_at: float, pause_s: float) -> None:
        now = time.monotonic()
        self.paused_until = max(self.paused_until, now + pause_s)
        if sent_at > self._shrunk_at:  # those sent before then were too many already
            self.size, self._growth = max(1.0, self.size / 2), _CAREFUL_GROWTH
            self._changed_at = self._shrunk_at = now


class BatchRunner:
    def __init__(
        self, files: BatchFiles, address: Address, api_key: str | None, on_row: Callable[[], None]
    ) -> None:
        self._files, self._address, self._on_row = files, address, on_row
        self._headers = {"content-type": "application/json"}
        self._headers |= {"authorization": f"Bearer {api_key}"} if api_key else {}
        self._window, self._has_room = Window(), asyncio.Event()
        self._num_open = self._num_sending = self._num_bytes = 0
        self._sending_turn = asyncio.Lock()
        self._reached_at: float | None = None
        self._answered_at = time.monotonic()
        self._has_unread_lines = True

    async def run(self) -> None:
        """Raises LabError if the server is out of order. What is left then gets no row."""
        connector, jar = aiohttp.TCPConnector(limit=0), aiohttp.DummyCookieJar()
        session = aiohttp.ClientSession(connector=connector, cookie_jar=jar, timeout=_TIMEOUT)
        try:
            async with session, asyncio.TaskGroup() as tasks:
                for line in self._files.unfinished():
                    if isinstance(line.request, str):
                        self._write(line, BatchError("invalid_line", line.request, line.number))
                        continue
                    await self._until(self._may_read)
                    body = _unstreamed(line.request)
                    self._num_open, self._num_bytes = (
                        self._num_open + 1,
                        self._num_bytes + len(body),
                    )
                    tasks.create_task(self._finish(session, line, line.request.url, body))
                self._has_unread_lines = False
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None

    def _may_read(self) -> bool:
        return self._num_open < self._window.size and self._num_bytes < _MAX_BYTES_IN_FLIGHT

    def _may_send(self) -> bool:
        window = self._window
        return self._num_sending < window.size and time.monotonic() >= window.paused_until

    async def _until(self, is_ready: Callable[[], bool]) -> None:
        while not is_ready():
            self._has_room.clear()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_GROW_EVERY_S / 5):
                    await self._has_room.wait()
            if self._num_sending >= self._window.size:
                self._window.grow()

    def _write(self, line: InputLine, result: BatchResponse | BatchError) -> None:
        self._files.write(line, result)
        self._on_row()

    async def _finish(
        self, session: aiohttp.ClientSession, line: InputLine, path: str, body: bytes
    ) -> None:
        started_at, num_faults = time.monotonic(), 0
        for attempt in count():
            async with self._sending_turn:
                await self._until(self._may_send)
            sent_at = time.monotonic()
            result, pause_s = await self._send(session, path, body)
            status = result.status_code if isinstance(result, BatchResponse) else None
            if status and status < 500 and status not in (408, 429):
                self._answered_at = time.monotonic()
                break
            is_away = isinstance(result, BatchError) and result.code == "unreachable"
            if status in (429, 503) or is_away:
                self._window.push_back(sent_at, pause_s or 0)
            if status == 429 or (status == 503 and pause_s is not None):
                if sent_at - self._answered_at > _MAX_REFUSING_S + (pause_s or 0):
                    raise LabError(f"the server has long refused every request, with {status}")
            elif not is_away and (num_faults := num_faults + 1) >= _MAX_FAULTS:
                if self._has_unread_lines and self._answered_at < started_at:
                    raise LabError(f"the server fails every request: {result}")
                break
            backoff_s = min(_FIRST_BACKOFF_S * 2 ** min(attempt, 10), _MAX_BACKOFF_S)
            await asyncio.sleep(max(pause_s or 0, backoff_s * random.uniform(0.5, 1)))
        self._write(line, result)
        self._num_open, self._num_bytes = self._num_open - 1, self._num_bytes - len(body)
        self._has_room.set()

    async def _send(
        self, session: aiohttp.ClientSession, path: str, body: bytes
    ) -> tuple[BatchResponse | BatchError, float | None]:
        """One attempt's result, and the pause that the server asks for."""
        url, self._num_sending = self._address.root + path, self._num_sending + 1
        try:
            post = session.post(url, data=body, headers=self._headers, allow_redirects=False)
            async with post as reply:
                content = await reply.read()
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            if self._reached_at is None or time.monotonic() - self._reached_at > _MAX_OUTAGE_S:
                raise LabError(f"{self._address.root} cannot be reached: {error}") from None
            return BatchError("unreachable", str(error)), None
        except aiohttp.ClientError as error:
            self._reached_at = time.monotonic()
            return BatchError("connection_lost", str(error) or type(error).__name__), None
        finally:
            self._num_sending -= 1
            self._has_room.set()
        self._reached_at = time.monotonic()
        if reply.status == 401:
            raise LabError("the server answers 401; give its key with --api-key")
        try:
            answer = msgspec.json.decode(content)
        except ValueError:
            answer = content.decode(errors="replace")
        response = BatchResponse(reply.status, reply.headers.get("x-request-id"), answer)
        return response, retry_after_s(reply.headers.get("retry-after", ""))


def _unstreamed(request: BatchRequest) -> bytes:
    fields = {k: v for k, v in request.body.items() if k not in ("stream", "stream_options")}
    return msgspec.json.encode(fields)
