"""This process as one of several replicas: its link to Redis, and what goes over it."""

import asyncio
import contextlib
import logging
import secrets
import time
from collections import deque
from collections.abc import Collection, Iterator, Mapping, MutableMapping, Sequence
from typing import Any, Literal

import msgspec
from redis.asyncio.client import PubSub
from redis.exceptions import RedisError

from policies.api import BackendView, Request
from policies.scheduler.backend import Backend
from policies.scheduler.lease import Lease
from policies.scheduler.peers import Peers
from policies.scheduler.rules import Rules
from policies.scheduler.scheduler import Scheduler
from policies.scheduler.verdicts import WAIT_FOR_BACKEND, Wait
from proxy.replicas.connection import new_clients
from proxy.replicas.messages import (
    Batch,
    Demand,
    Drain,
    Holds,
    Message,
    Notice,
    Owner,
    Signal,
    Start,
    Step,
)
from proxy.replicas.mirror import LEASES_PER_TURN, Mirror, OwnLeases
from proxy.replicas.orders import Orders
from proxy.replicas.permits import Permits
from proxy.replicas.rates import SharedRateLimiter
from proxy.replicas.settings import RedisSettings
from proxy.replicas.snapshot import Snapshot
from tracing.tasks import is_cancelled, supervise

log = logging.getLogger("tokenlane.redis")

_BATCH_INTERVAL_S = 0.005
_OWNER_TTL_S = 7 * 24 * 3600
_MAX_RESPONSE_ID_LENGTH = 256
_MAX_LOOKUPS = 8  # or a burst of them could use up the pool of connections
_MAX_UNSAVED_OWNERS = 10_000
_NOTICES: msgspec.msgpack.Decoder[Notice] = msgspec.msgpack.Decoder(Notice)
_LINK_ERRORS = (RedisError, OSError)


class Replica(Peers):
    def __init__(
        self,
        settings: RedisSettings,
        scheduler: Scheduler,
        owners: MutableMapping[str, Owner],
        orders: Orders,
        num_workers: int,
    ) -> None:
        self.settings = settings
        self.state: Literal["connecting", "connected", "unreachable"] = "connecting"
        self.error: str | None = None
        self.num_outages = self._num_commands = 0
        self._name = f"{time.time_ns():016x}-{secrets.token_hex(4)}"  # the oldest sorts first
        self._scheduler = scheduler
        self._clock = scheduler.clock
        self._owners = owners
        self._num_workers = num_workers
        self._heard_at: dict[str, float] = {}
        self._told_holds = Holds({}, self._scheduler.residency.own_deferred_tokens)
        self._outbox: list[Message] = []
        self._notices: list[Notice] = []
        self._unsaved_owners: deque[Owner] = deque(maxlen=_MAX_UNSAVED_OWNERS)
        self._is_due = asyncio.Event()
        self._owes_heartbeat = self._owes_snapshot = True
        self._clients = new_clients(settings)
        self._client = self._clients[0]
        # Channels, unlike keys, are shared by all databases.
        database = self._client.connection_pool.connection_kwargs.get("db", 0)
        self._channel = settings.key("replicas", str(database))
        self._lookups = asyncio.Semaphore(_MAX_LOOKUPS)

        self._own, self._mirror = OwnLeases(), Mirror(scheduler)
        self._orders, self._drains = orders, orders.drains
        self._permits = Permits(self._name, settings, scheduler, self._is_due.set)
        self._rates = SharedRateLimiter(self._name, settings, self._clock, self._is_due.set)
        self.rate_limiter = self._rates
        self.snapshot = Snapshot(self._client, settings, scheduler.knowledge, orders, self._say)
        self._task = supervise("redis", self._stay_connected)

    @property
    def num_replicas(self) -> int:
        """The number of replicas with this one. During an outage, it is the last that was known."""
        return max(1 + len(self._heard_at), self._num_workers)

    @property
    def fallback_share(self) -> float:
        return self.settings.fallback_share or 1 / self.num_replicas

    @property
    def num_commands(self) -> int:
        return self._num_commands + self.snapshot.num_commands

    # What the scheduler calls.

    @property
    def held_prefill_s(self) -> Mapping[BackendView, float]:
        return self._mirror.held_prefill_s

    @property
    def deferred_tokens(self) -> tuple[int, int]:
        return self._mirror.deferred_tokens

    def permitted(self, request: Request, backends: Sequence[Backend]) -> Sequence[Backend] | Wait:
        if self.state == "connecting":  # any backend may turn out to be drained
            return WAIT_FOR_BACKEND
        return self._permits.narrow(request, backends) or self._permits.wait_for(request)

    def on_hold(self) -> None:
        self._is_due.set()

    def on_start(self, lease: Lease, now: float) -> None:
        self._permits.take(lease)
        self._say(self._own.start(lease, now))

    def on_hand_over(self, lease: Lease, now: float) -> None:
        self._say(self._own.step(lease, "hand_over"))

    def on_first_token(self, lease: Lease, now: float) -> None:
        self._say(self._own.step(lease, "first_token"))

    def on_end(self, lease: Lease, now: float) -> None:
        self._permits.give_back(lease)
        self._say(self._own.step(lease, lease.ending or "release"))

    def configure(self, rules: Rules, backends: Collection[Backend]) -> None:
        by_key = {backend.key: backend for backend in backends}
        self._mirror.configure(by_key)
        self.snapshot.backends = by_key
        self._permits.configure(rules, backends)
        self._drains.configure(backends)
        if self._mirror.has_found_missed_backend():
            self._say(Signal("ask_for_snapshot"))
        self._is_due.set()

    # What the rest of the proxy calls.

    def share_drain(self, backend: Backend, deadline_s: float | None = None) -> None:
        self._say(self._drains.order(backend, deadline_s))
        self.snapshot.is_wanted.set()

    def share(self, notice: Notice) -> None:
        if self.state == "connected":
            self._notices.append(notice)
            self._is_due.set()
        self.snapshot.is_wanted.set()

    def share_owner(self, owner: Owner) -> None:
        self._unsaved_owners.append(owner)
        self._say(owner)

    async def find_owner(self, response_id: str) -> Owner | None:
        """Looks up a response that is older than this replica, or too new to have been heard of."""
        await asyncio.sleep(4 * _BATCH_INTERVAL_S)
        async with self._lookups:
            is_missing = self._owners.get(response_id) is None and self.state == "connected"
            if is_missing and len(response_id) <= _MAX_RESPONSE_ID_LENGTH:
                self._num_commands += 1
                with contextlib.suppress(*_LINK_ERRORS, ValueError):
                    stored = await self._client.get(self.settings.key("owner", response_id))
                    if isinstance(stored, bytes):
                        self._owners[response_id] = msgspec.msgpack.decode(stored, type=Owner)
        return self._owners.get(response_id)

    async def close(self) -> None:
        """Leaves its permits and its snapshot to the others at once."""
        while self._task.cancel():  # again and again, as redis-py can swallow a cancellation
            await asyncio.wait([self._task], timeout=0.1)
        if self.state == "connected":
            with contextlib.suppress(*_LINK_ERRORS):
                if self.snapshot.is_loaded and self._is_leader():
                    await self.snapshot.save()
                self._permits.give_up()
                self._owes_heartbeat = True
                await self._sync(Signal("goodbye"))
        for client in self._clients:
            await client.aclose()

    def _say(self, message: Message) -> None:
        """Queues a message. In an outage it is dropped, and a snapshot makes up for it later."""
        if self.state == "connected":
            self._outbox.append(message)
            self._is_due.set()

    def _is_leader(self) -> bool:
        return all(self._name < other for other in self._heard_at)

    # The link.

    async def _stay_connected(self) -> None:
        while True:
            try:
                async with self._client.pubsub() as channel, asyncio.TaskGroup() as tasks:
                    await self._join(channel)
                    tasks.create_task(self._listen(channel))
                    tasks.create_task(self._talk())
                    tasks.create_task(self._beat())
                    tasks.create_task(self.snapshot.keep(self._is_leader))
            except Exception as error:
                await self._fall_back(error)
            await asyncio.sleep(self.settings.heartbeat_s / 2)

    async def _join(self, channel: PubSub) -> None:
        await channel.subscribe(self._channel)
        await self._next_message(channel)
        await self.snapshot.load_orders()
        self._owes_heartbeat = self._owes_snapshot = True
        await self._sync(Signal("ask_for_snapshot"))
        log.info("sharing state through Redis")
        # Leases may have come and gone while that was on its way.
        self.state, self.error, self._owes_snapshot = "connected", None, True
        self._heard_at = dict.fromkeys(self._heard_at, self._clock())
        self._permits.fall_back(None)
        self._rates.fall_back(None)
        self._scheduler.run_pass()
        self._is_due.set()

    async def _fall_back(self, error: BaseException) -> None:
        while isinstance(error, ExceptionGroup):
            error = error.exceptions[0]
        if self.state != "unreachable":
            self.num_outages += 1
            log.warning(
                "Redis is unusable (%s); going on alone, with %.0f%% of each limit",
                error,
                100 * self.fallback_share,
                exc_info=None if isinstance(error, _LINK_ERRORS) else error,
            )
        self.state, self.error, self._outbox = "unreachable", str(error), []
        self._permits.fall_back(self.fallback_share)
        self._rates.fall_back(self.fallback_share)
        await self._mirror.forget_all()
        self._scheduler.run_pass()
        with contextlib.suppress(*_LINK_ERRORS):  # they may lead to a master that no longer is
            await self._client.connection_pool.disconnect(inuse_connections=False)

    async def _beat(self) -> None:
        while True:
            await asyncio.sleep(self.settings.heartbeat_s)
            for replica, heard_at in list(self._heard_at.items()):
                if self._clock() - heard_at > self.settings.expiry_s:
                    log.warning("a replica has gone silent, so its requests are written off")
                    await self._forget(replica)
            self._owes_heartbeat = True
            self._is_due.set()

    async def _forget(self, replica: str) -> None:
        self._heard_at.pop(replica, None)
        self._permits.forget(replica)
        await self._mirror.forget(replica)
        self._is_due.set()

    # Talking.

    async def _talk(self) -> None:
        while not is_cancelled():
            await self._is_due.wait()
            self._is_due.clear()
            await self._sync()
            await asyncio.sleep(_BATCH_INTERVAL_S)

    async def _sync(self, *more: Message) -> None:
        """One round trip, with all that has come up since the last."""
        is_snapshot, self._owes_snapshot = self._owes_snapshot, False
        is_heartbeat, self._owes_heartbeat = self._owes_heartbeat or is_snapshot, False
        messages, self._outbox = self._outbox, []
        notices, self._notices = self._notices, []
        if is_snapshot:
            notices += self._orders.roster.orders
            messages += [*self._own.snapshot(self._clock()), *self._drains.marks()]
        held = self._scheduler.held_prefill_s({}).items()
        holds = Holds(
            {self._mirror.key_of(view): round(prefill_s, 2) for view, prefill_s in held},
            self._scheduler.residency.own_deferred_tokens,
        )
        if is_heartbeat or holds != self._told_holds:
            messages.append(holds)
            self._told_holds = holds
        permits, demands = self._permits.sync(is_heartbeat)
        scripts = [script for script in (permits, self._rates.sync(is_heartbeat)) if script]
        messages += [*demands, *more]

        pipeline = self._client.pipeline(transaction=False)
        for script in scripts:
            pipeline.eval(script.text, len(script.keys), *script.keys, *script.arguments)
        for owner in (owners := list(self._unsaved_owners)):
            key = self.settings.key("owner", owner.response_id)
            pipeline.set(key, msgspec.msgpack.encode(owner), ex=_OWNER_TTL_S)
        # The batch goes last, so that freed permits are free when the others hear of them.
        if messages or notices or is_heartbeat:
            encoded = [msgspec.Raw(msgspec.msgpack.encode(each)) for each in notices]
            batch = msgspec.msgpack.encode(Batch(self._name, messages, is_snapshot, encoded))
            pipeline.publish(self._channel, batch)
        self._num_commands += len(pipeline)
        replies = await pipeline.execute(raise_on_error=False)
        # A full Redis refuses owners, which is no reason to stop sharing the rest.
        for reply in (*replies[: len(scripts)], *replies[len(scripts) + len(owners) :]):
            if isinstance(reply, Exception):
                raise reply
        for owner in owners:
            if self._unsaved_owners and self._unsaved_owners[0] is owner:
                self._unsaved_owners.popleft()
        for script, reply in zip(scripts, replies, strict=False):
            script.on_reply(reply)
        if permits:
            self._scheduler.run_pass()

    # Listening.

    async def _next_message(self, channel: PubSub) -> Any:
        """Its own heartbeats come back, so silence means that the link is dead."""
        limit_s = self.settings.timeout_s + self.settings.heartbeat_s * (self.state == "connected")
        if (message := await channel.get_message(timeout=limit_s)) is None:
            raise TimeoutError("no answer in time")
        return message["data"]

    async def _listen(self, channel: PubSub) -> None:
        decoder = msgspec.msgpack.Decoder(Batch)
        while not is_cancelled():
            try:
                batch = decoder.decode(await self._next_message(channel))
            except (msgspec.DecodeError, TypeError):
                log.debug("a message on %s is from no replica, and is ignored", self._channel)
                continue
            if batch.replica != self._name:
                await self._hear(batch)
                self._scheduler.run_pass()

    async def _hear(self, batch: Batch) -> None:
        replica = batch.replica
        if replica not in self._heard_at and not batch.is_snapshot:
            self._say(Signal("ask_for_snapshot"))
        self._heard_at[replica] = self._clock()
        if batch.notices and self._orders.hear(_notices_in(batch)):
            self.snapshot.is_wanted.set()
        for turn, message in enumerate(batch.messages, 1):
            match message:
                case Start():
                    self._mirror.start(replica, message)
                case Step():
                    self._mirror.step(replica, message)
                case Holds():
                    self._mirror.hold(replica, message)
                case Demand():
                    self._permits.hear(replica, message)
                case Owner():
                    self._owners[message.response_id] = message
                case Drain():
                    self._drains.hear(message)
                    self.snapshot.is_wanted.set()
                case Signal("ask_for_snapshot"):
                    self._owes_snapshot = True
                    self._is_due.set()
                case Signal("ask_for_picture"):
                    self.snapshot.is_wanted.set()
                case Signal("picture_saved"):
                    self.snapshot.is_fresh.set()
                case Signal("goodbye"):
                    await self._forget(replica)
            if not turn % LEASES_PER_TURN:
                await asyncio.sleep(0)
        if batch.is_snapshot:
            running = {each.lease for each in batch.messages if isinstance(each, Start)}
            await self._mirror.forget(replica, but=running)


def _notices_in(batch: Batch) -> Iterator[Notice]:
    for raw in batch.notices:
        with contextlib.suppress(msgspec.DecodeError):  # it is from a later release
            yield _NOTICES.decode(raw)
