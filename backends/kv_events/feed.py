"""Feeds one backend's precise index. It is replaced when `kv_events` or the ranks change."""

import asyncio
import logging
from functools import partial
from typing import TYPE_CHECKING

from backends.endpoint import CALL_ERRORS, describe_error
from backends.kv_events.sources import ask_for_sources, on_host
from backends.kv_events.token_source import TokenSource
from backends.server import Server
from backends.settings import KvEventSource
from policies.api.prompt import Fallback
from policies.kv_cache.precise import PreciseCache
from policies.scheduler.scheduler import Scheduler
from tracing.tasks import supervise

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
    def __init__(self, server: Server, scheduler: Scheduler) -> None:
        self.server = server
        self.cache = server.backend.precise = PreciseCache()
        self.tokens = TokenSource(server.endpoint, scheduler.clock)
        self._scheduler = scheduler
        self._clock = scheduler.clock
        self._settings = server.endpoint.settings.kv_events
        self._num_ranks = len(server.endpoint.servers)
        self._sources: tuple[KvEventSource, ...] = ()
        self._subscribers: dict[Subscriber, asyncio.Task[None]] = {}
        self._source_error = "it has not been asked for its publishers yet"
        self._tasks = [supervise("kv_events", self._review, server.name)]
        if isinstance(self._settings, tuple):
            self._subscribe(self._settings)
        else:
            self._tasks.append(supervise("kv_events", self._watch_sources, server.name))

    @property
    def is_current(self) -> bool:
        endpoint = self.server.endpoint
        has_same_ranks = self._num_ranks == len(endpoint.servers)
        return has_same_ranks and self._settings == endpoint.settings.kv_events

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
            return self._source_error
        if fallback is Fallback.PARTIAL:
            return next(rank.missing for rank in self.cache.ranks if rank.missing)
        errors = (each.error for each in self._subscribers if fallback is Fallback.DISCONNECTED)
        return next(filter(None, errors), _EXPLANATIONS[fallback])

    def adapter_of(self, model: str | None) -> str | None:
        """The LoRA adapter that the name asks for, going by the events or else the model list."""
        if model and self.cache.adapters.get(model):
            return model
        return model and self.server.endpoint.models.adapter_named(model)

    async def _watch_sources(self) -> None:
        """Keeps asking for the publishers, since a restart or scaling may change them."""
        server = self.server
        while True:
            try:
                self._subscribe(await ask_for_sources(server.endpoint))
            except CALL_ERRORS as error:
                self._source_error = f"asking for its publishers failed: {describe_error(error)}"
                if isinstance(error, ValueError) and self.cache.fallback is Fallback.DISCONNECTED:
                    self._subscribe(())
            due_at = self._clock() + server.health.settings.models_interval_s
            while self._clock() < due_at:
                await asyncio.sleep(server.health.settings.probe_interval_s)
                if self.cache.fallback in (Fallback.NO_SOURCE, Fallback.DISCONNECTED):
                    break

    def _subscribe(self, sources: tuple[KvEventSource, ...]) -> None:
        from backends.kv_events.subscriber import Subscriber  # loads ZMQ, which few set-ups need

        if (rank := self.server.rank) is not None:
            is_complete = len(sources) == self._num_ranks
            if sources and not is_complete:
                self._source_error = f"it has {self._num_ranks} ranks but {len(sources)} publishers"
            sources = sources[rank : rank + 1] if is_complete else ()
        if sources == self._sources:
            return
        for task in self._subscribers.values():
            task.cancel()
        name, host, self._sources = self.server.backend.key, self.server.address.host, sources
        on_reset = partial(self._scheduler.note_restart, self.server.backend)
        subscribers = [
            Subscriber(name, on_host(source, host), self.cache, on_reset) for source in sources
        ]
        self._subscribers = {each: supervise("kv_events", each.run, name) for each in subscribers}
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
                log.info("%s is matched by %s", server.backend.key, basis)
