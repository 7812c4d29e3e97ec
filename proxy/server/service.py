"""The state that all requests share, and the one step by which a new set-up takes effect."""

import asyncio
import logging
import secrets
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine
from random import Random
from typing import TYPE_CHECKING, NamedTuple

from msgspec.structs import replace

from backends.discovery.fleet import ChangingFleet
from backends.discovery.sources import Discovery
from backends.server import Server
from policies.lru import Lru
from policies.scheduler.rules import Rules
from policies.scheduler.scheduler import Scheduler
from proxy.config.setup import Setup
from proxy.ingress.body_memory import Budgets
from proxy.ingress.preparation import Preparer
from proxy.replicas.messages import Owner
from proxy.server.logs import RequestLog, configure_logging
from proxy.server.workers.siblings import Worker
from tracing.record_log import RecordLog
from tracing.recorder import Recorder
from tracing.records import new_header
from tracing.tracer import Tracer

if TYPE_CHECKING:
    from proxy.replicas.replica import Replica

log = logging.getLogger("tokenlane")

_MAX_STORED_RESPONSES = 100_000


class Reload(NamedTuple):
    unix_s: float
    error: str | None


class Service:
    def __init__(
        self,
        setup: Setup,
        clock: Callable[[], float] = time.monotonic,
        worker: Worker | None = None,
    ) -> None:
        self.clock = clock
        self.worker = worker
        self.traces: Counter[str] = Counter(exported=0, failed=0, dropped=0)
        self.reloads: Counter[str] = Counter(applied=0, refused=0)
        self.policy_errors: Counter[str] = Counter()
        self.records: Counter[str] = Counter(written=0, failed=0, dropped=0)
        self.last_reload: Reload | None = None
        self.bound = setup.config.listen
        self.is_draining = self.is_refusing = False
        """A shutdown first fails /ready, and only then refuses."""
        self.reload: Callable[[], Awaitable[str | None]] | None = None
        self.budgets, self.preparer, self.request_log = Budgets(), Preparer(), RequestLog()
        self.cutoffs: set[asyncio.Timeout] = set()
        """One for each request being served, by which a shutdown can end it."""
        self._owners: Lru[str, Owner] = Lru(_MAX_STORED_RESPONSES)
        self.recorder = Recorder(self._new_tracer(setup), clock)
        self.scheduler = Scheduler(
            setup.rules,
            clock=clock,
            rng=Random(),
            set_timer=self._set_timer,
            on_policy_error=self._on_policy_error,
        )
        self.discovery = Discovery(lambda: self._configure_fleet(self.scheduler.rules))
        self.fleet = ChangingFleet(
            clock, self.scheduler.run_pass, self._on_health_change, self._forget_cache
        )
        self.scheduler.knowledge.costs.lag_s = self.recorder.loop_watch.lag_s
        self._timer: asyncio.TimerHandle | None = None
        self._background: set[asyncio.Task[None]] = set()
        self.replica = self._join_replicas(setup)
        self.apply(setup)

    def apply(self, setup: Setup) -> None:
        """No request sees half of a set-up: it is checked already, and nothing here awaits."""
        config = setup.config
        if config.tracing != self.recorder.tracer.settings:
            old_tracer, self.recorder.tracer = self.recorder.tracer, self._new_tracer(setup)
            self.in_background(old_tracer.close())
        self._configure_records(setup)
        self.config, self.routes, self.tenants = config, setup.routes, setup.tenants
        configure_logging(config.log)
        self._logged_policies: set[str] = set()
        self.discovery.configure(config.backends, config.discovery)
        self._configure_fleet(setup.rules)

    async def close(self) -> None:
        await self.discovery.close()
        if self._timer:
            self._timer.cancel()
        if self.replica:
            await self.replica.close()
        await asyncio.gather(self.recorder.close(), *self._background)
        await self.fleet.close()
        self.preparer.close()

    @property
    def is_ready(self) -> bool:
        return not self.is_draining and any(server.is_usable for server in self.fleet.servers)

    def set_draining(self, server: Server, is_draining: bool) -> None:
        if server.is_draining == is_draining:
            return
        server.is_draining = is_draining
        if is_draining:
            log.info("%s is draining its %d requests", server.name, server.num_in_flight)
            self.scheduler.note_loss()
        else:
            log.info("%s is no longer draining", server.name)
            server.health.begin_slow_start()
        self.scheduler.run_pass()

    def note_owner(self, owner: Owner) -> None:
        if self._owners.get(owner.response_id) != owner:
            self._owners.put(owner.response_id, owner)
            if self.replica:
                self.replica.share_owner(owner)

    async def find_owner(self, response_id: str) -> Owner | None:
        owner = self._owners.get(response_id)
        return await self.replica.find_owner(response_id) if self.replica and not owner else owner

    def server_named(self, name: str) -> Server | None:
        return next((server for server in self.fleet.servers if server.name == name), None)

    def sample_tokens(self, server: Server, model: str | None, text: bytes) -> None:
        """Now and then has a finished prompt tokenised, for clients that ask for no usage."""
        lengths, monitor = self.scheduler.knowledge.prompt_lengths, self.fleet.monitors.get(server)
        if monitor is None or not lengths.claim_sample(model, len(text), self.clock()):
            return

        async def sample() -> None:
            if num_tokens := await monitor.count_tokens(model, text.decode(errors="ignore")):
                lengths.learn(model, len(text), num_tokens)

        self.in_background(sample())

    def _configure_fleet(self, rules: Rules) -> None:
        self.fleet.empty_sources = self.discovery.empty_sources
        self.fleet.configure(self.discovery.backends, self.config.health)
        if self.replica:
            self.replica.configure(rules, self.fleet.servers)
        self.scheduler.configure(rules, self.fleet.servers)
        self.recorder.metrics.keep_only([each.name for each in self.fleet.servers], self.clock())

    def _join_replicas(self, setup: Setup) -> "Replica | None":
        if (settings := setup.config.redis) is None:
            return None
        from proxy.replicas.replica import Replica  # redis-py takes a while to import

        num_workers = self.worker.num_workers if self.worker else 1
        return Replica(settings, self.scheduler, self._owners, self.set_draining, num_workers)

    def _configure_records(self, setup: Setup) -> None:
        settings, old_log = setup.config.records, self.recorder.record_log
        if old_log and old_log.settings.path == settings.path:
            old_log.settings = settings
            old_log.header = replace(old_log.header, setup=setup.described)
            return
        if old_log:
            self.in_background(asyncio.to_thread(old_log.close))
        self.recorder.record_log = None
        if settings.path:
            header = new_header("serve", {}, setup.described, time.time())
            secret = self.worker.records_secret if self.worker else secrets.randbits(64)
            self.recorder.record_log = RecordLog(
                settings, header, self.clock(), self.records, secret
            )

    def _new_tracer(self, setup: Setup) -> Tracer:
        return Tracer(setup.config.tracing, setup.span_destination, self.traces)

    def in_background(self, work: Coroutine[None, None, None]) -> None:
        task = asyncio.create_task(work)
        self._background.add(task)
        task.add_done_callback(self._background.discard)

    def _set_timer(self, when: float) -> None:
        if self._timer:
            self._timer.cancel()
        delay_s = max(0.001, when - self.clock())
        self._timer = asyncio.get_running_loop().call_later(delay_s, self.scheduler.on_timer)

    def _on_health_change(self, server: Server) -> None:
        if not server.is_up:  # it will most likely come back restarted, with an empty cache
            self._forget_cache(server)
            server.take_report(None, self.clock())
            server.batch.learn_afresh(self.scheduler.knowledge.costs)
            if server.health.has_been_up:
                self.scheduler.note_loss()
        self.scheduler.run_pass()

    def _forget_cache(self, server: Server) -> None:
        self.scheduler.knowledge.prefix_index.clear(server.approximate)

    def _on_policy_error(self, name: str, error: Exception) -> None:
        self.policy_errors[name] += 1
        if name not in self._logged_policies:
            self._logged_policies.add(name)
            log.error(
                "policy %s failed, so requests go on without it; repeats are only counted",
                name,
                exc_info=error,
            )
