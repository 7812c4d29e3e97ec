"""One backend's precise index, for as long as its `kv_events` key stays as it is."""

import asyncio
import logging
from collections.abc import Callable
from typing import TYPE_CHECKING

import aiohttp

from backends.kv_events.sources import on_host, read_sources
from backends.kv_events.token_source import TokenSource
from backends.monitor import Monitor, describe
from backends.server import Server
from backends.settings import KvEventSource
from policies.kv_cache.precise import PreciseCache
from policies.kv_cache.token_blocks import Fallback

if TYPE_CHECKING:
    from backends.kv_events.subscriber import Subscriber

log = logging.getLogger("tokenlane.backends")

_REVIEW_INTERVAL_S = 0.1
_EXPLANATIONS = {
    Fallback.DISCONNECTED: "its publisher is not connected",
    Fallback.CATCHING_UP: "missed events are being replayed",
    Fallback.NO_EVENTS: "it has announced no block of full attention yet",
    Fallback.SILENT: "it computed a prompt and announced nothing",
    Fallback.MISMATCH: "the blocks that it announces are not those of the prompts as tokenised",
    Fallback.NOT_TOKENIZABLE: "its last request had a route or content that /tokenize cannot take",
    Fallback.TOKENIZE_TIMEOUT: "/tokenize took over prefix_index.tokenize_timeout_ms",
    Fallback.TOKENIZE_FAILED: "/tokenize is missing or failed",
}


class Feed:
    def __init__(self, server: Server, monitor: Monitor, clock: Callable[[], float]) -> None:
        self.server = server
        self.settings = server.kv_events
        self.cache = server.backend.precise = PreciseCache()
        self.tokens = TokenSource(monitor, clock)
        self._monitor = monitor
        self._clock = clock
        self._sources: tuple[KvEventSource, ...] = ()
        self._subscribers: dict[Subscriber, asyncio.Task[None]] = {}
        self._source_error = "it has not been asked yet"
        self._tasks = [asyncio.create_task(self._review())]
        if isinstance(self.settings, tuple):
            self._subscribe(self.settings)
        else:
            self._tasks.append(asyncio.create_task(self._watch_sources()))

    def stop(self) -> list[asyncio.Task[None]]:
        self.server.backend.precise = None
        self.tokens.stop()
        for task in (tasks := [*self._tasks, *self._subscribers.values()]):
            task.cancel()
        return tasks

    @property
    def fallback(self) -> Fallback | None:
        return self.cache.fallback or self.cache.last_token_fallback

    def explain(self, fallback: Fallback) -> str:
        if fallback is Fallback.NO_SOURCE:
            return f"/kv_event_sources: {self._source_error}"
        if fallback is Fallback.PARTIAL:
            return next(rank.missing for rank in self.cache.ranks if rank.missing)
        errors = (each.error for each in self._subscribers if fallback is Fallback.DISCONNECTED)
        return next(filter(None, errors), _EXPLANATIONS[fallback])

    def adapter_of(self, model: str | None) -> str | None:
        """The model, if it is a LoRA adapter. A backend that hides its cards shows it by events."""
        cards = self.server.cards or ()
        has_parent = any(card["id"] == model and card.get("parent") for card in cards)
        return model if has_parent or (model and self.cache.adapters.get(model)) else None

    async def _watch_sources(self) -> None:
        """Again and again, since a restart may bring other ports, and scaling other ranks."""
        server = self.server
        while True:
            try:
                status, reply = await self._monitor.call("/kv_event_sources")
                if status != 200:
                    raise ValueError(f"HTTP {status}; list the endpoints in kv_events")
                self._subscribe(await read_sources(reply, server.address.host))
            except (aiohttp.ClientError, OSError, RecursionError) as error:
                self._source_error = describe(error)
            except ValueError as error:
                self._source_error = str(error)
                if self.cache.fallback is Fallback.DISCONNECTED:
                    self._subscribe(())
            due_at = self._clock() + server.health.settings.models_interval_s
            while self._clock() < due_at:
                await asyncio.sleep(server.health.settings.probe_interval_s)
                if self.cache.fallback in (Fallback.NO_SOURCE, Fallback.DISCONNECTED):
                    break

    def _subscribe(self, sources: tuple[KvEventSource, ...]) -> None:
        from backends.kv_events.subscriber import Subscriber  # loads ZMQ, which few set-ups need

        if sources == self._sources:
            return
        for task in self._subscribers.values():
            task.cancel()
        name, host, self._sources = self.server.name, self.server.address.host, sources
        subscribers = [Subscriber(name, on_host(source, host), self.cache) for source in sources]
        self._subscribers = {each: asyncio.create_task(each.run()) for each in subscribers}
        self.cache.ranks = [each.blocks for each in subscribers]

    async def _review(self) -> None:
        server = self.server
        logged: Fallback | None = Fallback.CATCHING_UP
        while True:
            await asyncio.sleep(_REVIEW_INTERVAL_S)
            self.cache.review(
                self._clock(),
                server.backend.report.kv_capacity_tokens if server.backend.report else None,
            )
            if (fallback := self.cache.fallback) not in (logged, Fallback.CATCHING_UP):
                logged = fallback
                basis = (
                    f"the approximate index ({self.explain(fallback)})" if fallback else "KV events"
                )
                log.info("%s is matched by %s", server.name, basis)
