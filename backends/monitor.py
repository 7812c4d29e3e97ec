"""Watches one endpoint: its health, its models and its load."""

import asyncio
import logging
from collections.abc import Callable, Mapping

import msgspec

from backends.adapters import TokenizeRoute
from backends.endpoint import CALL_ERRORS, Endpoint, describe_error
from backends.load_watch import LoadWatch
from backends.models import ModelCard, read_cards
from backends.server import Server
from policies.scheduler.scheduler import Scheduler
from tracing.tasks import Background, supervise

MIN_MODELS_INTERVAL_S = 0.25
"""However many requests name an unknown model, a list is read no more often than this."""
_DOWN_PROBE_INTERVAL_S = 0.5
_MAX_MODEL_LOAD_S = 300.0  # after which Ollama itself gives up
# A server whose metrics are slow to come goes into service without them.
_FIRST_METRICS_WAIT_S = 1.0


class _Tokens(msgspec.Struct):
    count: int = 0
    tokens: list[msgspec.Raw] = []


class Monitor:
    """The background tasks that probe one endpoint and read its models and metrics."""

    def __init__(
        self, endpoint: Endpoint, scheduler: Scheduler, on_ranks_changed: Callable[[], None]
    ) -> None:
        self.load = LoadWatch(endpoint, scheduler, on_ranks_changed)
        self._endpoint = endpoint
        self._scheduler = scheduler
        self._clock = scheduler.clock
        self._models_read_at = 0.0
        self._next_models_read: asyncio.Task[None] | None = None
        self._reads = Background()
        self._tasks = [
            supervise("probes", self._watch_health, endpoint.name),
            supervise("metrics", self.load.run, endpoint.name),
        ]

    def stop(self) -> list[asyncio.Task[None]]:
        for task in self._tasks:
            task.cancel()
        return [*self._tasks, *self._reads.cancel()]

    # Models.

    async def read_models(self, credentials: Mapping[str, str]) -> list[ModelCard] | str:
        """The server's model cards, or why there are none."""
        try:
            status, body = await self._endpoint.call("/v1/models", credentials=credentials)
            if status in (401, 403):
                has_key = self._endpoint.has_own_key
                reason = "its api_key was refused" if has_key else "it needs a key"
                return f"HTTP {status}, {reason}"
            return read_cards(body) if status == 200 else f"HTTP {status}"
        except CALL_ERRORS as error:
            return describe_error(error)

    def reread_models(self) -> asyncio.Task[None]:
        """Schedules a read of the model list. Callers share it until it starts."""

        async def reread() -> None:
            await asyncio.sleep(self._models_read_at + MIN_MODELS_INTERVAL_S - self._clock())
            self._next_models_read = None
            await self._refresh_models()

        if self._next_models_read is None:
            self._next_models_read = self._reads.start(reread())
        return self._next_models_read

    async def _refresh_models(self) -> None:
        endpoint, self._models_read_at = self._endpoint, self._clock()
        cards = await self.read_models({})
        if isinstance(cards, str):
            endpoint.log_change("models", f"gives no model list ({cards})", logging.WARNING)
            return
        names = ", ".join(str(card["id"]) for card in cards)
        endpoint.log_change("models", f"serves {names or 'no model'}")
        endpoint.set_cards(cards)
        self._scheduler.run_pass()

    def learn_prompt_length(self, model: str | None, text: bytes) -> None:
        """Has the server count the text's tokens, and teaches the estimate of prompt lengths."""
        self._reads.start(self._count_tokens(model, text))

    async def _count_tokens(self, model: str | None, text: bytes) -> None:
        adapter = self._endpoint.adapter
        path, text_field = adapter.tokenize_route if adapter else TokenizeRoute()
        request_body = {"model": model, text_field: text.decode(errors="ignore")}
        try:
            status, body = await self._endpoint.call(path, json=request_body)
            reply = msgspec.json.decode(body, type=_Tokens) if status == 200 else _Tokens()
        except CALL_ERRORS:
            return
        num_tokens = reply.count or len(reply.tokens)
        self._scheduler.estimates.prompt_lengths.learn(model, len(text), num_tokens)

    # Health.

    async def _watch_health(self) -> None:
        endpoint = self._endpoint
        while True:
            failure = await self._probe()
            for server in endpoint.servers:
                if failure:
                    server.health.probe_failed(failure)
                elif failure is None:
                    server.health.probe_passed()
                self._eject_if_frozen(server)
            endpoint.pool.close_idle()
            interval_s = endpoint.health_settings.probe_interval_s
            await asyncio.sleep(
                interval_s if endpoint.is_up else min(interval_s, _DOWN_PROBE_INTERVAL_S)
            )

    async def _probe(self) -> str | None:
        """Probes the server, and returns None if it passed or else the reason why not.

        The reason is empty for a timeout that does not count against the server.
        """
        endpoint, started_at = self._endpoint, self._clock()
        try:
            status, _ = await endpoint.call("/health")
        except CALL_ERRORS as error:
            # An engine too busy to answer a probe is alive for as long as its tokens flow.
            if isinstance(error, TimeoutError) and endpoint.pool.has_read_since(started_at):
                return ""
            return describe_error(error) or type(error).__name__
        # A server with no such route shows by its 404 that it is there.
        if status >= 500:
            return f"/health gave HTTP {status}"
        models_due_at = self._models_read_at + endpoint.health_settings.models_interval_s
        if not endpoint.is_up or endpoint.models.cards is None or started_at >= models_due_at:
            await self._refresh_models()
        if not endpoint.is_up:  # learn its ranks and sleep state before its first request
            await asyncio.wait(
                [self._reads.start(self.load.read_after_outage())], timeout=_FIRST_METRICS_WAIT_S
            )
        return "it is asleep" if endpoint.is_asleep else None

    def _eject_if_frozen(self, server: Server) -> None:
        """Ejects a server that has requests but makes no tokens, which its probes may not show."""
        backend, limit_s = server.backend, server.health.settings.frozen_after_s
        if self._endpoint.kind is None and self._endpoint.models.are_loaded_on_demand:
            limit_s = max(limit_s, _MAX_MODEL_LOAD_S)
        since = (now := self._clock()) - limit_s
        since -= backend.batch.model.fleet.lag_s(since, now)
        counted_at = self._endpoint.tokens_counted_at
        if not backend.is_up or server.health.is_ejected or counted_at > since:
            return
        has_counter = bool(backend.report and backend.report.output_tokens)
        due_at = backend.batch.token_due_at(can_see_all=has_counter)
        if due_at is not None and due_at < since and not server.pool.has_read_since(since):
            server.health.eject(f"as it has requests, but has made no token for {limit_s:g} s")
