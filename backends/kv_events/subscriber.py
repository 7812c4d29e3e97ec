"""Subscribes to one publisher, and recovers from gaps, lost connections and restarts."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncGenerator, Callable, Iterator
from functools import cache

import zmq
import zmq.asyncio
from xxhash import xxh3_64_intdigest
from zmq.utils.monitor import parse_monitor_message

from backends.kv_events.reader import Reader
from backends.settings import KvEventSource
from policies.api.prompt import Fallback
from policies.kv_cache.announced_blocks import AnnouncedBlocks
from policies.kv_cache.precise import PreciseCache

log = logging.getLogger("tokenlane.backends")

_RECONNECT_S = 0.1
_REPLAY_TIMEOUT_MS = 2000
_END_OF_REPLAY = 2**64 - 1
_SOCKET_OPTIONS = {
    zmq.LINGER: 0,
    zmq.MAXMSGSIZE: 16 * 2**20,
    # An idle publisher sends nothing, so only ZMQ's own pings tell it from a dead one.
    zmq.HEARTBEAT_IVL: 1000,
    zmq.HEARTBEAT_TIMEOUT: 5000,
    # vLLM replays its whole log at once, and drops the messages that do not fit the queue.
    zmq.RCVHWM: 10_000,
}


class Subscriber:
    def __init__(
        self,
        name: str,
        source: KvEventSource,
        precise: PreciseCache,
        on_reset: Callable[[], None] = lambda: None,
    ) -> None:
        self.blocks = AnnouncedBlocks()
        self.error: str | None = None
        """The error that keeps it from opening a socket, if there is one."""
        self._name = name
        self._source = source
        self._reader = Reader(precise, self.blocks, on_reset)
        self._next_number = 0
        self._last_digest: int | None = None

    async def run(self) -> None:
        while True:
            try:
                await self._stay_connected()
            except* zmq.ZMQError as errors:
                self.error = str(errors.exceptions[0])
            finally:
                self.blocks.link_fallback = Fallback.DISCONNECTED
            await asyncio.sleep(_RECONNECT_S)

    async def _stay_connected(self) -> None:
        """Follows one connection, on a new socket that holds no message of an earlier one."""
        source, changes = self._source, zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED
        with _socket(zmq.SUB, source.endpoint) as live, live.get_monitor_socket(changes) as monitor:
            try:
                live.subscribe(b"")
                (live.bind if source.bind else live.connect)(source.endpoint)
                self.error = None
                if await _next_change(monitor) == zmq.EVENT_HANDSHAKE_SUCCEEDED:
                    async with asyncio.TaskGroup() as tasks:
                        following = tasks.create_task(self._follow(live))
                        await _next_change(monitor)
                        following.cancel()
            finally:
                live.disable_monitor()  # or ZMQ's thread would block on telling a closed socket

    async def _follow(self, live: zmq.asyncio.Socket) -> None:
        self.blocks.link_fallback = Fallback.CATCHING_UP
        if not await self._is_same_publisher():
            self._restart()
        await self._catch_up()
        last_number = -1
        while True:
            frames = await live.recv_multipart()
            if len(frames) != 3 or len(frames[1]) != 8:
                self._note_lost_events("a message did not have a topic, a number and a batch")
                await asyncio.sleep(0)
                continue
            if (number := int.from_bytes(frames[1])) < last_number:
                self._restart()
            last_number = number
            if number > self._next_number:
                await self._catch_up()
            await self._apply(number, frames[2], is_live=True)

    async def _is_same_publisher(self) -> bool:
        """Whether the publisher's copy of the last batch is the one that was applied.

        Sequence numbers cannot tell, as a restarted publisher may have passed the old number.
        """
        if self._last_digest is not None:
            async with contextlib.aclosing(self._replay(self._next_number - 1)) as batches:
                async for _, payload in batches:
                    return xxh3_64_intdigest(payload) == self._last_digest
        return False

    def _restart(self) -> None:
        self._reader.restart()
        self._next_number, self._last_digest = 0, None

    async def _catch_up(self) -> None:
        """Replays missed batches. A replay can have gaps too, so it repeats while that helps."""
        self.blocks.link_fallback, asked_from = Fallback.CATCHING_UP, None
        while asked_from != self._next_number:
            asked_from = self._next_number
            async with contextlib.aclosing(self._replay(asked_from)) as batches:
                async for number, payload in batches:
                    if number == _END_OF_REPLAY:
                        if not self._next_number:  # it has never stored a block
                            self.blocks.clear()
                        asked_from = self._next_number
                    elif number > self._next_number > asked_from:
                        break
                    else:
                        await self._apply(number, payload, is_live=False)
        self.blocks.link_fallback = None

    async def _replay(self, first: int) -> AsyncGenerator[tuple[int, bytes], None]:
        """Yields numbered batches up to the end marker, or until the publisher stops answering."""
        if (endpoint := self._source.replay_endpoint) is None:
            return
        with _socket(zmq.DEALER, endpoint) as dealer, contextlib.suppress(zmq.Again):
            dealer.setsockopt(zmq.RCVTIMEO, _REPLAY_TIMEOUT_MS)
            dealer.connect(endpoint)
            await dealer.send_multipart([b"", first.to_bytes(8)])
            # Older versions send no topic, so the frames are counted from the end.
            while len(frames := await dealer.recv_multipart()) >= 3 and len(frames[-2]) == 8:
                yield (number := int.from_bytes(frames[-2])), frames[-1]
                if number == _END_OF_REPLAY:
                    return

    async def _apply(self, number: int, payload: bytes, *, is_live: bool) -> None:
        if self._next_number <= number < _END_OF_REPLAY:
            if number == 0:
                self.blocks.clear()
            elif number > self._next_number:
                self._note_lost_events(
                    f"batches {self._next_number} to {number - 1} could not be replayed"
                )
            # With no digest, a batch that is cut off halfway makes the next connection start over.
            self._next_number, self._last_digest = number + 1, None
            try:
                for _ in self._reader.apply(payload, is_live=is_live):
                    await asyncio.sleep(0)
            except (ValueError, TypeError, OverflowError, RecursionError) as error:
                self._note_lost_events(f"a batch was malformed: {error}"[:200])
            self._last_digest = xxh3_64_intdigest(payload)
        # With messages waiting, receiving does not yield, and a burst would hold up every stream.
        await asyncio.sleep(0)

    def _note_lost_events(self, cause: str) -> None:
        """Empties the index, since the lost events may have removed any block."""
        if not self.blocks.missing:
            log.warning("%s has lost KV events: %s", self._name, cause)
        self.blocks.clear(cause)


@cache
def _context() -> zmq.asyncio.Context:
    context = zmq.asyncio.Context()
    context.set(zmq.MAX_SOCKETS, 16_384)  # four for each publisher, where the default is 1,023
    return context


@contextlib.contextmanager
def _socket(kind: int, endpoint: str) -> Iterator[zmq.asyncio.Socket]:
    with _context().socket(kind) as socket:
        for option, value in _SOCKET_OPTIONS.items():
            socket.setsockopt(option, value)
        socket.setsockopt(zmq.IPV6, endpoint.startswith("tcp://["))
        yield socket


async def _next_change(monitor: zmq.asyncio.Socket) -> int:
    return parse_monitor_message(await monitor.recv_multipart())["event"]
