"""The backends of the current config, each watched by a monitor."""

import asyncio
import logging
from collections.abc import Callable, KeysView, Mapping, Sequence
from functools import cache

import aiohttp

from backends.adapters import Adapter
from backends.address import Address
from backends.cache_resets import ResetDetector
from backends.endpoint import Endpoint
from backends.health import Health
from backends.kv_events.feed import Feed
from backends.models import ModelCard, Models
from backends.monitor import MIN_MODELS_INTERVAL_S, Monitor
from backends.server import Server
from backends.settings import BackendSettings, HealthSettings
from backends.tls import client_context
from policies.scheduler.backend import Backend
from policies.scheduler.scheduler import Scheduler
from tracing.tasks import Background

log = logging.getLogger("tokenlane.backends")

# However large the fleet is, clients can make the proxy read this many model lists a second.
_LIST_READS_PER_S = 64
_LIST_WAIT_S, _MAX_SEARCH_S = 1.0, 10.0
_POLL_S = 0.02


class Fleet:
    def __init__(self, scheduler: Scheduler, on_ranks_changed: Callable[[], None]) -> None:
        """`on_ranks_changed` must configure the fleet again, and tell the scheduler."""
        self.servers: list[Server] = []
        self.feeds: dict[Server, Feed] = {}
        """The KV event feeds of the servers that have `kv_events`."""
        self.needs_cache_salt = self.is_discovering = False
        self._scheduler = scheduler
        self._clock = scheduler.clock
        self._on_ranks_changed = on_ranks_changed
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=3),
            cookie_jar=aiohttp.DummyCookieJar(),
        )
        self._endpoints: dict[Endpoint, Monitor | None] = {}
        self._monitors: dict[Endpoint, Monitor] = {}
        """The same without the hosted ones, which nothing watches."""
        # These also keep removed backends that still have streams, so one that is added back keeps
        # its load.
        self._by_address: dict[Address, Endpoint] = {}
        self._by_backend: dict[Backend, Server] = {}
        self._next_search: asyncio.Task[None] | None = None
        self._searches = Background()
        self._list_reads, self._list_reads_due_at = asyncio.Lock(), 0.0
        scheduler.observe(ResetDetector(lambda backend: self.forget_cache(backend.name)))

    def configure(self, backends: Sequence[BackendSettings], health: HealthSettings) -> None:
        removed, self._monitors, self._endpoints = self._endpoints, {}, {}
        context_of = cache(client_context)  # files are read once for all who share them
        for settings in backends:
            if (endpoint := self._by_address.get(settings.address)) is None:
                endpoint = Endpoint(settings, self._scheduler, self._session)
                self._by_address[endpoint.address] = endpoint
            endpoint.configure(settings, health)
            if endpoint.address.is_tls:
                try:
                    endpoint.pool.tls = context_of(*settings.tls)
                except OSError as error:
                    log.error("%s keeps its last TLS files: %s", endpoint.name, error)
                    endpoint.pool.tls = endpoint.pool.tls or context_of(None, None, None)
            if endpoint not in removed:
                log.info("%s is %s", endpoint.name, endpoint.address.root)
            self._endpoints[endpoint] = self._watch(endpoint, removed.pop(endpoint, None))
        for endpoint, monitor in removed.items():
            log.info("%s is removed; its %d requests run on", endpoint.name, endpoint.num_in_flight)
            if monitor:
                monitor.stop()
        self.servers = [server for endpoint in self._endpoints for server in endpoint.servers]
        # A stream that is set aside has no lease, but it still has its mover.
        busy = [s for s in self._by_backend.values() if s.backend.num_in_flight or s.health.movers]
        self._by_backend = {server.backend: server for server in (*busy, *self.servers)}
        self._configure_feeds()
        for endpoint in list(self._by_address.values()):
            if endpoint not in self._endpoints and not endpoint.num_in_flight:
                endpoint.pool.close_idle(max_idle_s=0)
                del self._by_address[endpoint.address]

    def _watch(self, endpoint: Endpoint, monitor: Monitor | None) -> Monitor | None:
        if endpoint.settings.hosted:
            if monitor:
                monitor.stop()
                endpoint.servers[0].backend.take_report(None, self._clock())
            if not endpoint.is_up:
                self._searches.start(self._put_in_service(endpoint))
            return None
        monitor = monitor or Monitor(endpoint, self._scheduler, self._on_ranks_changed)
        monitor.load.needs_cache_salt, self._monitors[endpoint] = self.needs_cache_salt, monitor
        return monitor

    async def _put_in_service(self, hosted: Endpoint) -> None:
        """Waits for the first probes of the others, or every start would send it their requests."""
        for _ in range(round(hosted.health_settings.probe_timeout_s / _POLL_S)):
            await asyncio.sleep(_POLL_S)
            if not self.is_discovering and all(
                e.servers[0].health.is_known for e in self._monitors
            ):
                break
        hosted.servers[0].health.put_in_service()

    def _configure_feeds(self) -> None:
        wanted = dict.fromkeys(each for each in self.servers if each.endpoint.settings.kv_events)
        for server, feed in list(self.feeds.items()):
            if server not in wanted or not feed.is_current:
                self.feeds.pop(server).stop()
        self.feeds = {each: self.feeds.get(each) or Feed(each, self._scheduler) for each in wanted}

    async def close(self) -> None:
        tasks = [task for monitor in self._monitors.values() for task in monitor.stop()]
        tasks += [task for feed in self.feeds.values() for task in feed.stop()]
        await asyncio.gather(*tasks, *self._searches.cancel(), return_exceptions=True)
        for endpoint in self._by_address.values():
            endpoint.pool.close_idle(max_idle_s=0)
        await self._session.close()

    @property
    def endpoints(self) -> KeysView[Endpoint]:
        return self._endpoints.keys()

    @property
    def backends(self) -> list[Backend]:
        return [server.backend for server in self.servers]

    def server_of(self, backend: Backend) -> Server:
        return self._by_backend[backend]

    def health_of(self, backend: Backend) -> Health:
        return self._by_backend[backend].health

    def named(self, name: str, rank: int | None = None) -> Server | None:
        """The server with that name. If it has ranks, it is the given rank or else the first."""
        found = [
            server for server in self.servers if name in (server.name, server.backend.public_name)
        ]
        return min(found, key=lambda server: server.rank != rank, default=None)

    def public_names(self) -> Callable[[str], str]:
        """What gives a backend's name for clients. One that has gone still has its series."""
        known = {each.name: each.settings.public_name for each in self._by_address.values()}
        return lambda name: known.get(name, "(removed)" if ":" in name else name)

    def forget_cache(self, name: str) -> None:
        """Empties the index of a backend whose cache was reset. A reset covers all its ranks."""
        for server in self.servers:
            if server.name == name:
                self._scheduler.note_restart(server.backend)

    def sample_prompt(self, server: Server, model: str | None, text: bytes) -> None:
        """Occasionally has a finished prompt tokenised, since some clients ask for no usage."""
        lengths = self._scheduler.estimates.prompt_lengths
        monitor = self._monitors.get(server.endpoint)
        if monitor and lengths.claim_sample(model, len(text), self._clock()):
            monitor.learn_prompt_length(model, text)

    # Models.

    def has_only(self, kind: Adapter) -> bool:
        return all(endpoint.kind is kind for endpoint in self._monitors)

    def serves(self, model: str | None, with_hosted: bool = True) -> bool:
        backends = (server.backend for server in self.servers)
        return any(b.serves(model) and (with_hosted or not b.is_hosted) for b in backends)

    @property
    def model_names(self) -> list[str]:
        """The names that clients are shown, including those of backends that are down."""
        cards = [card for endpoint in self._endpoints for card in endpoint.models.advertised]
        return sorted({str(card["id"]) for card in cards})

    async def search_for_models(self) -> None:
        """Reads every list again, as an adapter may just have been loaded.

        Callers share a search until it starts.
        """

        async def search() -> None:
            await self._pace_list_reads(len(self._monitors))
            self._next_search = None
            if reads := [each.reread_models() for e, each in self._monitors.items() if e.is_up]:
                await asyncio.wait(reads, timeout=MIN_MODELS_INTERVAL_S + _LIST_WAIT_S)

        self._next_search = self._next_search or self._searches.start(search())
        await asyncio.wait([self._next_search], timeout=_MAX_SEARCH_S)

    async def _pace_list_reads(self, num_reads: int) -> None:
        async with self._list_reads:
            await asyncio.sleep(self._list_reads_due_at - self._clock())
            self._list_reads_due_at = self._clock() + num_reads / _LIST_READS_PER_S

    def note_not_found(self, server: Server) -> None:
        """Reads the list of a server that has answered 404, as it may have lost an adapter."""
        if monitor := self._monitors.get(server.endpoint):
            monitor.reread_models()

    async def model_cards(
        self, credentials: Mapping[str, str], with_hosted: bool
    ) -> list[ModelCard]:
        """One card for each model. A backend that hides its list is asked with the client's key."""
        hiding = {e for e in self._monitors if credentials and e.is_up and e.models.cards is None}
        if hiding:
            await self._pace_list_reads(len(hiding))

        async def cards_of(endpoint: Endpoint, monitor: Monitor | None) -> list[ModelCard]:
            if monitor and endpoint in hiding:
                reply = await monitor.read_models(credentials)
                if not isinstance(reply, str):
                    return Models(reply, endpoint.settings.models).advertised
            return endpoint.models.advertised

        merged: dict[object, ModelCard] = {}
        endpoints = self._endpoints if with_hosted else self._monitors
        for cards in await asyncio.gather(*(cards_of(*pair) for pair in endpoints.items())):
            for card in cards:
                merged.setdefault(card["id"], card)
        return list(merged.values())
