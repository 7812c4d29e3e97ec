"""The backends of the current config, each watched by a monitor."""

import asyncio
import logging
from collections.abc import Callable, KeysView, Mapping, Sequence

import aiohttp

from backends.address import Address
from backends.kv_events.feed import Feed
from backends.monitor import Monitor
from backends.server import ModelCard, Server
from backends.settings import BackendSettings, HealthSettings

log = logging.getLogger("tokenlane.backends")

_MODEL_SEARCH_S = 1.0


class Fleet:
    def __init__(
        self,
        clock: Callable[[], float],
        on_news: Callable[[], None],
        on_health_change: Callable[[Server], None],
        on_restart: Callable[[Server], None],
    ) -> None:
        self._clock = clock
        self._on_news = on_news
        self._on_restart = on_restart
        self._on_health_change = on_health_change
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=3),
            cookie_jar=aiohttp.DummyCookieJar(),
        )
        self.monitors: dict[Server, Monitor] = {}
        self.feeds: dict[Server, Feed] = {}
        """Of the servers with `kv_events`."""
        # With removed servers that still have streams, so that one put back keeps its load.
        self._servers: dict[Address, Server] = {}
        self._model_search: asyncio.Future[list[None]] | None = None
        self._searched_at = 0.0

    def configure(self, backends: Sequence[BackendSettings], health: HealthSettings) -> None:
        removed, self.monitors = self.monitors, {}
        for settings in backends:
            server = self._servers.get(settings.address)
            if server is None:
                server = Server(settings, self._clock, self._on_health_change)
                self._servers[server.address] = server
            server.configure(settings, health)
            monitor = removed.pop(server, None)
            if monitor is None:
                log.info("%s is %s", server.name, server.address.root)
                monitor = Monitor(
                    server, self._session, self._clock, self._on_news, self._on_restart
                )
            self.monitors[server] = monitor
        for server, monitor in removed.items():
            log.info("%s is removed; its %d requests run on", server.name, server.num_in_flight)
            monitor.stop()
        self._configure_feeds()
        for server in list(self._servers.values()):
            if server not in self.monitors and not server.num_in_flight:
                server.pool.close_idle(max_idle_s=0)
                del self._servers[server.address]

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
        await asyncio.gather(*tasks, return_exceptions=True)
        for server in self._servers.values():
            server.pool.close_idle(max_idle_s=0)
        await self._session.close()

    @property
    def servers(self) -> KeysView[Server]:
        return self.monitors.keys()

    def serves(self, model: str | None) -> bool:
        return any(server.serves(model) for server in self.monitors)

    async def search_for_models(self) -> None:
        """Reads every list again, as an adapter may just have been loaded. Callers share a read."""
        search = self._model_search
        if search is None or (
            search.done() and self._clock() - self._searched_at > _MODEL_SEARCH_S
        ):
            self._searched_at = self._clock()
            reads = [monitor.refresh_models() for s, monitor in self.monitors.items() if s.is_up]
            self._model_search = search = asyncio.gather(*reads)
        await asyncio.wait([search], timeout=_MODEL_SEARCH_S)

    async def model_cards(self, credentials: Mapping[str, str]) -> list[ModelCard]:
        """One card for each model. A backend that hides its list is asked with the client's key."""

        async def cards_of(server: Server, monitor: Monitor) -> list[ModelCard]:
            listed = server.cards
            if listed is None and credentials and server.is_up:
                reply = await monitor.read_models(credentials)
                listed = None if isinstance(reply, str) else reply
            cards = {str(card["id"]): card for card in listed or ()}
            names = cards if server.models is None else sorted(server.models)
            return [cards.get(name) or {"id": name, "object": "model"} for name in names]

        merged: dict[object, ModelCard] = {}
        for cards in await asyncio.gather(*(cards_of(*pair) for pair in self.monitors.items())):
            for card in cards:
                merged.setdefault(card["id"], card)
        return list(merged.values())
