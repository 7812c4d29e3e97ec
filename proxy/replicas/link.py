"""One replica's link to Redis: its state, the messages to publish, and the commands to send."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from typing import Any, Literal, NamedTuple, TypeVar

import msgspec
from redis.asyncio.client import PubSub
from redis.exceptions import RedisError

from proxy.config.redis_clients import new_clients
from proxy.config.schema import RedisSettings
from proxy.replicas.messages import Batch, Message
from tracing.tasks import is_cancelled

log = logging.getLogger("tokenlane.redis")

T = TypeVar("T")

BATCH_INTERVAL_S = 0.005
LINK_ERRORS = (RedisError, OSError)


class Script(NamedTuple):
    """A script and its arguments.

    The text is sent each time, so a flush or failover is harmless.
    """

    text: str
    keys: Sequence[str]
    arguments: Sequence[str | bytes | int]
    on_reply: Callable[[Any], None]


class Entry(NamedTuple):
    """A value to store, under a key within the namespace."""

    key: tuple[str, ...]
    value: object
    ttl_s: int


class Link:
    """Sends commands to Redis and receives the replicas' batches. All values are MessagePack."""

    def __init__(self, settings: RedisSettings) -> None:
        self.settings = settings
        self.state: Literal["connecting", "connected", "unreachable"] = "connecting"
        self.error: str | None = None
        self.num_outages = self.num_commands = 0
        self.is_due = asyncio.Event()
        """Set when there may be something to send."""
        self._outbox: list[Message] = []
        self._clients = new_clients(settings)
        self._client = self._clients[0]
        # Channels, unlike keys, are shared by all databases.
        database = self._client.connection_pool.connection_kwargs.get("db", 0)
        self._channel = settings.key("replicas", str(database))

    @property
    def is_connected(self) -> bool:
        return self.state == "connected"

    def mark_connected(self) -> None:
        self.state, self.error = "connected", None

    def mark_unreachable(self, error: BaseException) -> None:
        if self.state != "unreachable":
            self.num_outages += 1
        self.state, self.error, self._outbox = "unreachable", str(error), []

    async def close_idle_connections(self) -> None:
        with contextlib.suppress(*LINK_ERRORS):
            await self._client.connection_pool.disconnect(inuse_connections=False)

    async def close(self) -> None:
        for client in self._clients:
            await client.aclose()

    # Sending.

    def enqueue(self, message: Message) -> None:
        """Queues a message. In an outage it is dropped, as the full state is sent afterwards."""
        if self.is_connected:
            self._outbox.append(message)
            self.is_due.set()

    def take_queued(self) -> list[Message]:
        messages, self._outbox = self._outbox, []
        return messages

    async def round_trip(self, scripts: Sequence[Script], batch: Batch | None) -> None:
        """Runs the scripts and publishes the batch, in one pipeline."""
        pipeline = self._client.pipeline(transaction=False)
        for script in scripts:
            pipeline.eval(script.text, len(script.keys), *script.keys, *script.arguments)
        # The batch goes last, so that freed permits are free when the others learn of them.
        if batch is not None:
            pipeline.publish(self._channel, msgspec.msgpack.encode(batch))
        self.num_commands += len(pipeline)
        for script, reply in zip(scripts, await pipeline.execute(), strict=False):
            script.on_reply(reply)

    async def store(self, entry: Entry) -> None:
        self.num_commands += 1
        key, value = self.settings.key(*entry.key), msgspec.msgpack.encode(entry.value)
        await self._client.set(key, value, ex=entry.ttl_s)

    # Receiving.

    async def load(self, kind: type[T], key: str) -> T | None:
        """The value stored under the key, or None if it is missing or unreadable."""
        self.num_commands += 1
        stored = await self._client.get(key)
        try:
            return msgspec.msgpack.decode(stored, type=kind) if isinstance(stored, bytes) else None
        except msgspec.DecodeError as error:
            log.warning("%s is unreadable, and is ignored: %s", key, error)
            return None

    @contextlib.asynccontextmanager
    async def subscribe(self) -> AsyncIterator[AsyncIterator[Batch]]:
        """Yields the stream of all replicas' batches, once Redis has confirmed the subscription."""
        async with self._client.pubsub() as channel:
            await channel.subscribe(self._channel)
            await self._next_message(channel)
            async with contextlib.aclosing(self._batches(channel)) as batches:
                yield batches

    async def _batches(self, channel: PubSub) -> AsyncGenerator[Batch, None]:
        decoder = msgspec.msgpack.Decoder(Batch)
        while not is_cancelled():
            try:
                batch = decoder.decode(await self._next_message(channel))
            except (msgspec.DecodeError, TypeError):
                log.debug("a message on %s is from no replica, and is ignored", self._channel)
            else:
                yield batch

    async def _next_message(self, channel: PubSub) -> Any:
        """Waits for a message. A replica receives its own heartbeats, so silence is an outage."""
        limit_s = self.settings.timeout_s + (self.settings.heartbeat_s if self.is_connected else 0)
        if (message := await channel.get_message(timeout=limit_s)) is None:
            raise TimeoutError("no answer in time")
        return message["data"]
