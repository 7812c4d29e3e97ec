"""This process as one of several replicas: what it sends to the others and takes from them."""

import asyncio
import contextlib
import logging
import secrets
import time
from collections.abc import AsyncIterator, Collection, Mapping, Sequence

from cachetools import TTLCache

from backends.registry import Registration
from policies.api import BackendView, Request
from policies.scheduler.backend import Backend
from policies.scheduler.lease import Lease
from policies.scheduler.peers import Peers
from policies.scheduler.rules import Rules
from policies.scheduler.scheduler import Scheduler
from policies.scheduler.waits import WAIT_FOR_BACKEND, Wait
from proxy.config.schema import RedisSettings
from proxy.replicas.fleet_changes import FleetChanges
from proxy.replicas.link import BATCH_INTERVAL_S, LINK_ERRORS, Link
from proxy.replicas.messages import (
    AdminChange,
    Batch,
    Demand,
    Holds,
    LeaseStart,
    LeaseStep,
    Message,
    Registered,
    Signal,
)
from proxy.replicas.mirror import LEASES_PER_YIELD, Mirror, OwnLeases
from proxy.replicas.permits import Permits
from proxy.replicas.rates import SharedRateLimiter
from proxy.replicas.snapshot import Snapshot
from tracing.tasks import is_cancelled, supervise

log = logging.getLogger("tokenlane.redis")


class Replica(Peers):
    """Mirrors leases, limits and admins' changes between this scheduler and the others."""

    def __init__(
        self,
        settings: RedisSettings,
        scheduler: Scheduler,
        changes: FleetChanges,
        num_workers: int,
    ) -> None:
        self.settings = settings
        self.link = Link(settings)
        self.snapshot = Snapshot(self.link, scheduler.estimates, changes)
        self._name = f"{time.time_ns():016x}-{secrets.token_hex(4)}"  # the oldest sorts first
        self._scheduler = scheduler
        self._clock = scheduler.clock
        self._num_workers = num_workers
        self._last_seen_at: dict[str, float] = {}
        self._sent_holds = Holds({}, scheduler.residency.own_deferred_tokens)
        self._written_off: TTLCache[str, float] = TTLCache(1024, settings.lease_s, self._clock)
        """The replicas that went silent lately. It may turn out that Redis did."""
        self._owes_heartbeat = self._owes_full_state = True
        self._own, self._mirror = OwnLeases(), Mirror(scheduler)
        self._changes, self._drains = changes, changes.drains
        self._wake = self.link.is_due.set
        self._permits = Permits(self._name, settings, scheduler, self._wake)
        self._rates = SharedRateLimiter(self._name, settings, self._clock, self._wake)
        self.rate_limiter = self._rates
        self._task = supervise("redis", self._stay_connected)

    @property
    def num_replicas(self) -> int:
        """The number of replicas, including this one. In an outage it is the last known number."""
        return max(1 + len(self._last_seen_at), self._num_workers)

    @property
    def fallback_share(self) -> float:
        return self.settings.fallback_share or 1 / self.num_replicas

    # What the scheduler calls.

    @property
    def held_prefill_s(self) -> Mapping[BackendView, float]:
        return self._mirror.held_prefill_s

    @property
    def deferred_tokens(self) -> tuple[int, int]:
        return self._mirror.deferred_tokens

    def permitted(self, request: Request, backends: Sequence[Backend]) -> Sequence[Backend] | Wait:
        if self.link.state == "connecting":  # any backend may turn out to be drained
            return WAIT_FOR_BACKEND
        return self._permits.narrow(request, backends) or self._permits.wait_for(request)

    def on_hold(self) -> None:
        self._wake()

    def on_start(self, lease: Lease, now: float) -> None:
        self._permits.take(lease)
        self.link.enqueue(self._own.start(lease, now))

    def on_hand_over(self, lease: Lease, now: float) -> None:
        self.link.enqueue(self._own.step(lease, "hand_over"))

    def on_first_token(self, lease: Lease, now: float) -> None:
        self.link.enqueue(self._own.step(lease, "first_token"))

    def on_end(self, lease: Lease, now: float) -> None:
        self._permits.give_back(lease)
        self.link.enqueue(self._own.step(lease, lease.ending or "release"))

    def configure(self, rules: Rules, backends: Collection[Backend]) -> None:
        by_key = {backend.key: backend for backend in backends}
        self._mirror.configure(by_key)
        self.snapshot.backends = by_key
        self._permits.configure(rules, backends)
        self._drains.configure(backends)
        if self._mirror.has_found_missed_backend():
            self.link.enqueue(Signal("ask_for_state"))
        self._wake()

    # What the rest of the proxy calls.

    def share_drain(self, backend: Backend, deadline_s: float | None = None) -> None:
        self.share(self._drains.new_change(backend, deadline_s))

    def share_registration(self, registration: Registration) -> None:
        self.share(Registered(self._changes.sealed(registration)))

    def share(self, change: AdminChange) -> None:
        self.link.enqueue(change)
        self._changes.on_change()
        self.snapshot.is_wanted.set()

    async def close(self) -> None:
        """Saves the snapshot and gives up its permits, so that the others can take over at once."""
        while self._task.cancel():  # repeated, as redis-py can swallow a cancellation
            await asyncio.wait([self._task], timeout=0.1)
        if self.link.is_connected:
            with contextlib.suppress(*LINK_ERRORS):
                if self.snapshot.is_loaded and self._is_leader():
                    await self.snapshot.save()
                self._permits.give_up()
                self._owes_heartbeat = True
                await self._sync(Signal("goodbye"))
        await self.link.close()

    def _is_leader(self) -> bool:
        """Whether this is the oldest replica, which is the one that saves the snapshot."""
        return all(self._name < other for other in self._last_seen_at)

    # Joining, and going on alone in an outage.

    async def _stay_connected(self) -> None:
        while True:
            try:
                async with self.link.subscribe() as batches, asyncio.TaskGroup() as tasks:
                    await self._join()
                    tasks.create_task(self._receive_batches(batches))
                    tasks.create_task(self._send_batches())
                    tasks.create_task(self._tick_heartbeats())
                    tasks.create_task(self.snapshot.run(self._is_leader))
            except Exception as error:
                await self._fall_back(error)
            await asyncio.sleep(self.settings.heartbeat_s / 2)

    async def _join(self) -> None:
        await self.snapshot.load_changes()
        self._owes_heartbeat = self._owes_full_state = True
        await self._sync(Signal("ask_for_state"))
        log.info("sharing state through Redis")
        self.link.mark_connected()
        self._owes_full_state = True  # leases may have started or ended during that round trip
        self._last_seen_at = dict.fromkeys(self._last_seen_at, self._clock())
        self._permits.fall_back(None)
        self._rates.fall_back(None)
        self._scheduler.run_pass()
        self._wake()

    async def _fall_back(self, error: BaseException) -> None:
        while isinstance(error, ExceptionGroup):
            error = error.exceptions[0]
        if self.link.state != "unreachable":
            self._last_seen_at.update(self._written_off)
            log.warning(
                "Redis is unusable (%s); going on alone, with %.0f%% of each limit",
                error,
                100 * self.fallback_share,
                exc_info=None if isinstance(error, LINK_ERRORS) else error,
            )
        self.link.mark_unreachable(error)
        self._permits.fall_back(self.fallback_share)
        self._rates.fall_back(self.fallback_share)
        await self._mirror.forget_all()
        self._scheduler.run_pass()
        await self.link.close_idle_connections()  # after a failover, they lead to the old master

    async def _tick_heartbeats(self) -> None:
        while True:
            await asyncio.sleep(self.settings.heartbeat_s)
            for replica, seen_at in list(self._last_seen_at.items()):
                if self._clock() - seen_at > self.settings.expiry_s:
                    log.warning("a replica has gone silent, so its requests are written off")
                    self._written_off[replica] = seen_at
                    await self._forget(replica)
            self._owes_heartbeat = True
            self._wake()

    async def _forget(self, replica: str) -> None:
        self._last_seen_at.pop(replica, None)
        self._permits.forget(replica)
        await self._mirror.forget(replica)
        self._wake()

    # Sending.

    async def _send_batches(self) -> None:
        while not is_cancelled():
            await self.link.is_due.wait()
            self.link.is_due.clear()
            await self._sync()
            await asyncio.sleep(BATCH_INTERVAL_S)

    async def _sync(self, *more: Message) -> None:
        """Sends everything that has come up since the last call, in one round trip."""
        is_full_state, self._owes_full_state = self._owes_full_state, False
        is_heartbeat, self._owes_heartbeat = self._owes_heartbeat or is_full_state, False
        messages = self.link.take_queued()
        if is_full_state:
            messages += [*self._changes.saved().as_messages(), *self._own.running(self._clock())]
        held = self._scheduler.held_prefill_s({}).items()
        holds = Holds(
            {self._mirror.key_of(view): round(prefill_s, 2) for view, prefill_s in held},
            self._scheduler.residency.own_deferred_tokens,
        )
        if is_heartbeat or holds != self._sent_holds:
            messages.append(holds)
            self._sent_holds = holds
        permits, demands = self._permits.sync(is_heartbeat)
        scripts = [script for script in (permits, self._rates.sync(is_heartbeat)) if script]
        messages += [*demands, *more]

        batch = Batch(self._name, messages, is_full_state) if messages or is_heartbeat else None
        await self.link.round_trip(scripts, batch)
        if permits:
            self._scheduler.run_pass()

    # Receiving.

    async def _receive_batches(self, batches: AsyncIterator[Batch]) -> None:
        async for batch in batches:
            if batch.replica != self._name:
                await self._receive(batch)
                self._scheduler.run_pass()

    async def _receive(self, batch: Batch) -> None:
        replica = batch.replica
        if replica not in self._last_seen_at and not batch.is_full_state:
            self.link.enqueue(Signal("ask_for_state"))
        self._last_seen_at[replica] = self._clock()
        if changes := [each for each in batch.messages if isinstance(each, AdminChange)]:
            self._changes.receive(changes)
            self.snapshot.is_wanted.set()
        for number, message in enumerate(batch.messages, 1):
            match message:
                case LeaseStart():
                    self._mirror.start(replica, message)
                case LeaseStep():
                    self._mirror.step(replica, message)
                case Holds():
                    self._mirror.hold(replica, message)
                case Demand():
                    self._permits.receive(replica, message)
                case Signal("ask_for_state"):
                    self._owes_full_state = True
                    self._wake()
                case Signal("ask_for_snapshot"):
                    self.snapshot.is_wanted.set()
                case Signal("snapshot_saved"):
                    self.snapshot.is_fresh.set()
                case Signal("goodbye"):
                    await self._forget(replica)
            if not number % LEASES_PER_YIELD:
                await asyncio.sleep(0)
        if batch.is_full_state:
            running = {each.lease for each in batch.messages if isinstance(each, LeaseStart)}
            await self._mirror.forget(replica, keep=running)
