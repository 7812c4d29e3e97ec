"""The backends of the current config, each watched by a monitor."""

import asyncio
import logging
from collections.abc import KeysView, Mapping, Sequence

import aiohttp

from backends.address import Address
from backends.health import Health
from backends.kv_events.feed import Feed
from backends.monitor import Monitor
from backends.server import ModelCard, Server
from backends.settings import BackendSettings, HealthSettings
from policies.scheduler.backend import Backend
from policies.scheduler.scheduler import Scheduler
from tracing.tasks import Background

log = logging.getLogger("tokenlane.backends")

_MODEL_SEARCH_S = 1.0


class Fleet:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._clock = scheduler.clock
        self._sampling = Background()
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=3),
            cookie_jar=aiohttp.DummyCookieJar(),
        )
        self.monitors: dict[Server, Monitor] = {}
        self.feeds: dict[Server, Feed] = {}
        """The KV event feeds of the servers that have `kv_events`."""
        # With removed servers that still have streams, so that one put back keeps its load.
        self._servers: dict[Address, Server] = {}
        self._by_backend: dict[Backend, Server] = {}
        self._model_search: asyncio.Future[list[None]] | None = None
        self._searched_at = 0.0

    def configure(self, backends: Sequence[BackendSettings], health: HealthSettings) -> None:
        removed, self.monitors = self.monitors, {}
        for settings in backends:
            server = self._servers.get(settings.address)
            if server is None:
                server = Server(settings, self._scheduler)
                self._servers[server.address] = self._by_backend[server.backend] = server
            server.configure(settings, health)
            monitor = removed.pop(server, None)
            if monitor is None:
                log.info("%s is %s", server.name, server.address.root)
                monitor = Monitor(server, self._session, self._scheduler)
            self.monitors[server] = monitor
        for server, monitor in removed.items():
            log.info(
                "%s is removed; its %d requests run on", server.name, server.backend.num_in_flight
            )
            monitor.stop()
        self._configure_feeds()
        for server in list(self._servers.values()):
            if server not in self.monitors and not server.backend.num_in_flight:
                server.pool.close_idle(max_idle_s=0)
                del self._servers[server.address], self._by_backend[server.backend]

    def _configure_feeds(self) -> None:
        for server, feed in list(self.feeds.items()):
            if server not in self.monitors or feed.settings != server.kv_events:
                self.feeds.pop(server).stop()
        for server, monitor in self.monitors.items():
            if server.kv_events and server not in self.feeds:
                self.feeds[server] = Feed(server, monitor, self._clock)

    async def close(self) -> None:
        tasks = [task for monitor in self.monitors.values() for task in monitor.stop()]
        tasks += [task for feed in self.feeds.values() for task in feed.stop()]
        if self._model_search:
            self._model_search.cancel()
        await asyncio.gather(*tasks, self._sampling.finish(), return_exceptions=True)
        for server in self._servers.values():
            server.pool.close_idle(max_idle_s=0)
        await self._session.close()

    @property
    def servers(self) -> KeysView[Server]:
        return self.monitors.keys()

    @property
    def backends(self) -> list[Backend]:
        return [server.backend for server in self.monitors]

    def server_of(self, backend: Backend) -> Server:
        return self._by_backend[backend]

    def health_of(self, backend: Backend) -> Health:
        return self._by_backend[backend].health

    def named(self, name: str) -> Server | None:
        return next((server for server in self.monitors if server.name == name), None)

    def sample_prompt(self, server: Server, model: str | None, text: bytes) -> None:
        """Now and then has a finished prompt tokenised, for clients that ask for no usage."""
        lengths, monitor = self._scheduler.knowledge.prompt_lengths, self.monitors.get(server)
        if monitor and lengths.claim_sample(model, len(text), self._clock()):
            self._sampling.start(monitor.learn_prompt_length(model, text))

    def serves(self, model: str | None) -> bool:
        return any(server.backend.serves(model) for server in self.monitors)

    async def search_for_models(self) -> None:
        """Reads every list again, as an adapter may just have been loaded. Callers share a read."""
        search = self._model_search
        if search is None or (
            search.done() and self._clock() - self._searched_at > _MODEL_SEARCH_S
        ):
            self._searched_at = self._clock()
            reads = [
                monitor.refresh_models() for s, monitor in self.monitors.items() if s.backend.is_up
            ]
            self._model_search = search = asyncio.gather(*reads)
        await asyncio.wait([search], timeout=_MODEL_SEARCH_S)

    async def model_cards(self, credentials: Mapping[str, str]) -> list[ModelCard]:
        """One card for each model. A backend that hides its list is asked with the client's key."""

        async def cards_of(server: Server, monitor: Monitor) -> list[ModelCard]:
            listed = server.cards
            if listed is None and credentials and server.backend.is_up:
                reply = await monitor.read_models(credentials)
                listed = None if isinstance(reply, str) else reply
            cards = {str(card["id"]): card for card in listed or ()}
            names = cards if server.backend.models is None else sorted(server.backend.models)
            return [cards.get(name) or {"id": name, "object": "model"} for name in names]

        merged: dict[object, ModelCard] = {}
        for cards in await asyncio.gather(*(cards_of(*pair) for pair in self.monitors.items())):
            for card in cards:
                merged.setdefault(card["id"], card)
        return list(merged.values())
