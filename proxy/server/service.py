"""Builds the proxy's parts, wires them together, and applies each new config to them."""

import asyncio
import logging
import secrets
import time
from collections import Counter
from collections.abc import Callable
from random import Random
from typing import TYPE_CHECKING

from msgspec.structs import replace

from backends.discovery.fleet import ChangingFleet
from backends.discovery.sources import Discovery
from backends.registry import Registry
from backends.simulated.learnt_profile import backend_record
from policies.api.request import NOBODY
from policies.scheduler.scheduler import Scheduler
from proxy.admin.state import ProxyState
from proxy.admin.workers import Worker
from proxy.config.reload import Reloader, Reloads
from proxy.config.schema import Config
from proxy.config.setup import Setup, Source
from proxy.ingress.ingress import Ingress, reviewed
from proxy.ingress.preparation import Preparer
from proxy.ingress.throttles import BodyMemory, Pacer
from proxy.lifecycle.attempts import RetryBudget, Shared
from proxy.relay.upstream import Egress
from proxy.replicas.fleet_changes import FleetChanges
from proxy.server.exchange import Pipeline
from proxy.server.logs import RequestLog, configure_logging
from proxy.server.shutdown import Shutdown
from tracing.recorder import Recorder
from tracing.records import BackendRecord
from tracing.tasks import Background

if TYPE_CHECKING:
    from proxy.replicas.replica import Replica

log = logging.getLogger("tokenlane")


class Service:
    def __init__(
        self,
        setup: Setup,
        clock: Callable[[], float] = time.monotonic,
        worker: Worker | None = None,
    ) -> None:
        config = self._first_config = setup.config
        self.worker = worker
        self.bound = config.listen
        self.shutdown, self.reloads = Shutdown(), Reloads()
        self.recorder = Recorder(config.tracing, setup.span_destination, clock)
        self.scheduler = Scheduler(
            setup.rules,
            clock=clock,
            rng=Random(),
            set_timer=self._set_timer,
            on_error=self._on_policy_error,
        )
        self.scheduler.review = lambda ticket: reviewed(self.setup, ticket)
        self.scheduler.after_sending = asyncio.get_running_loop().call_soon
        self.scheduler.is_saturated = self.recorder.loop_watch.is_behind
        self.scheduler.estimates.costs.lag_s = self.recorder.loop_watch.lag_s
        self.fleet = ChangingFleet(self.scheduler, self._configure_fleet)
        self.recorder.usage.tenants.is_known = lambda name: name in self.setup.tenants.by_name
        self.recorder.usage.models.is_known = lambda name: any(
            name in (backend.models or ()) for backend in self.fleet.backends
        )
        self.discovery = Discovery(self._configure_fleet)
        self.registry = Registry()
        self.fleet_changes = FleetChanges(
            self.fleet, self.registry, self._configure_fleet, lambda: self.config.secrets
        )
        self.replica = self._join_replicas(config)
        self.state = ProxyState(
            self.scheduler,
            self.fleet,
            self.discovery,
            self.recorder,
            lambda: self.shutdown.is_draining,
            self.reloads,
            BodyMemory(),
            Counter(),
            self.replica,
            self.registry,
            self._configure_fleet,
            self.bound.host,
        )
        self._shared = Shared(
            self.scheduler, RetryBudget(config.limits, clock), self.fleet.health_of
        )
        self._preparer, self._pacer, self._request_log = Preparer(), Pacer(), RequestLog()
        self._background = Background()
        self._records_secret = worker.records_secret if worker else secrets.randbits(64)
        self._timer: asyncio.TimerHandle | None = None
        self.apply(setup)

    @property
    def config(self) -> Config:
        return self.setup.config

    def apply(self, setup: Setup) -> None:
        """Puts a checked set-up into effect. Nothing here awaits, so no request sees half of it."""
        self.setup, config, clock = setup, setup.config, self.scheduler.clock
        self.recorder.configure_tracing(config.tracing, setup.span_destination)
        self.recorder.configure_records(
            config.records, setup.described, self._records_secret, self._recorded_fleet
        )
        configure_logging(config.log)
        self._shared.retry_budget.limits = config.limits
        self._logged_policies: set[str] = set()
        self.pipeline = Pipeline(
            Ingress(setup, self.fleet, self._preparer, self._pacer, clock),
            self._shared,
            Egress(
                config,
                self.fleet,
                self._background,
                clock,
                self.recorder.loop_watch.lag_s,
            ),
            self.recorder,
            self._request_log,
            self.state.body_memory,
            self.shutdown,
        )
        self.discovery.configure(config.backends, config.discovery)
        self._configure_fleet()

    def new_reloader(self, source: Source, content: bytes) -> Reloader:
        def apply(setup: Setup, content: bytes) -> None:
            self.apply(setup)
            if self.worker:
                self.worker.keep_config(content)

        return Reloader(source, content, self._first_config, apply, self.reloads)

    async def close(self) -> None:
        await self.discovery.close()
        if self._timer:
            self._timer.cancel()
        if self.replica:
            await self.replica.close()
        await self._background.finish()
        await self.recorder.close()
        await self.fleet.close()
        self._preparer.close()

    def _configure_fleet(self) -> None:
        self.fleet.empty_sources = self.discovery.empty_sources
        self.fleet.is_discovering = bool(self.discovery.empty_sources)
        self.fleet.needs_cache_salt = self.setup.tenants.cache_salt(NOBODY) is not None
        self.fleet.configure(self.registry.applied_to(self.discovery.backends), self.config.health)
        self.scheduler.configure(self.setup.rules, self.fleet.backends)
        names = [server.name for server in self.fleet.servers]
        self.recorder.metrics.keep_only(names, self.scheduler.clock())

    def _recorded_fleet(self) -> list[BackendRecord]:
        """The fleet for the records, with a name for each data-parallel rank."""
        usable = [each for each in self.fleet.backends if each.is_usable and not each.is_hosted]
        return [replace(backend_record(each), name=each.key.replace("/", ":")) for each in usable]

    def _join_replicas(self, config: Config) -> "Replica | None":
        if config.redis is None:
            return None
        from proxy.replicas.replica import Replica  # redis-py takes a while to import

        num_workers = self.worker.num_workers if self.worker else 1
        replica = Replica(config.redis, self.scheduler, self.fleet_changes, num_workers)
        self.scheduler.work_with(replica)
        return replica

    def _set_timer(self, when: float) -> None:
        if self._timer:
            self._timer.cancel()
        delay_s = max(0.001, when - self.scheduler.clock())
        self._timer = asyncio.get_running_loop().call_later(delay_s, self.scheduler.on_timer)

    def _on_policy_error(self, name: str, error: Exception) -> None:
        self.state.policy_errors[name] += 1
        if name not in self._logged_policies:
            self._logged_policies.add(name)
            log.error(
                "policy %s failed, so requests go on without it; repeats are only counted",
                name,
                exc_info=error,
            )
