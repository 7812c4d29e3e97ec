"""Everything the proxy asks of one backend off the request path: health, models, load, tokens.

These calls use a client of their own, so they never wait behind streams.
"""

import asyncio
import logging
import random
from collections.abc import Mapping

import aiohttp
import msgspec
from yarl import URL

from backends.adapters import Tokenizer, read_metrics
from backends.server import ModelCard, Server
from policies.scheduler.scheduler import Scheduler

log = logging.getLogger("tokenlane.backends")

_DOWN_PROBE_INTERVAL_S = 0.5
_ABSENT_METRICS_INTERVAL_S = 30.0
_CALL_ERRORS = (aiohttp.ClientError, TimeoutError)


class _ModelList(msgspec.Struct):
    data: list[ModelCard]


class _Tokens(msgspec.Struct):
    count: int = 0
    tokens: list[object] = []


class Monitor:
    def __init__(
        self, server: Server, session: aiohttp.ClientSession, scheduler: Scheduler
    ) -> None:
        self._server = server
        self._session = session
        self._scheduler = scheduler
        self._clock = scheduler.clock
        self._tokenizer = Tokenizer()
        self._models_read_at = self._metrics_due_at = self._counted_at = 0.0
        self._output_tokens = 0
        self._logged: dict[str, str] = {}
        self._tasks = [
            asyncio.create_task(self._watch_health()),
            asyncio.create_task(self._watch_load()),
        ]

    def stop(self) -> list[asyncio.Task[None]]:
        for task in self._tasks:
            task.cancel()
        return self._tasks

    async def read_models(self, credentials: Mapping[str, str]) -> list[ModelCard] | str:
        """The backend's model cards, or why there are none."""
        try:
            status, body = await self.call("/v1/models", credentials=credentials)
            if status in (401, 403):
                reason = (
                    "its api_key was refused" if self._server.auth_headers else "it needs a key"
                )
                return f"HTTP {status}, {reason}"
            if status != 200:
                return f"HTTP {status}"
            cards = msgspec.json.decode(body, type=_ModelList).data
        except (*_CALL_ERRORS, ValueError) as error:
            return describe(error)
        return [card for card in cards if isinstance(card.get("id"), str)]

    async def refresh_models(self) -> None:
        server, self._models_read_at = self._server, self._clock()
        cards = await self.read_models({})
        if isinstance(cards, str):
            self._log_change("models", f"gives no model list ({cards})", logging.WARNING)
            return
        self._log_change("models", f"serves {', '.join(str(card['id']) for card in cards)}")
        server.take_cards(cards)
        self._scheduler.run_pass()

    async def learn_prompt_length(self, model: str | None, text: bytes) -> None:
        """Has the backend count the text's tokens, and teaches the estimate of prompt lengths."""
        path, text_field = self._tokenizer
        question = {"model": model, text_field: text.decode(errors="ignore")}
        try:
            status, body = await self.call(path, json=question)
            reply = msgspec.json.decode(body, type=_Tokens) if status == 200 else _Tokens()
        except (*_CALL_ERRORS, ValueError):
            return
        num_tokens = reply.count or len(reply.tokens)
        self._scheduler.knowledge.prompt_lengths.learn(model, len(text), num_tokens)

    async def _watch_health(self) -> None:
        server = self._server
        while True:
            await self._probe()
            self._eject_if_frozen()
            server.pool.close_idle()
            interval_s = server.health.settings.probe_interval_s
            await asyncio.sleep(
                interval_s if server.backend.is_up else min(interval_s, _DOWN_PROBE_INTERVAL_S)
            )

    def _eject_if_frozen(self) -> None:
        """A busy engine sends tokens, or its metrics count them. A frozen one may pass probes."""
        server, limit_s = self._server, self._server.health.settings.frozen_after_s
        since, has_counter = (
            self._clock() - limit_s,
            bool(server.backend.report and server.backend.report.output_tokens),
        )
        if not server.backend.is_up or server.health.is_ejected or self._counted_at > since:
            return
        due_at = server.backend.batch.token_due_at(can_see_all=has_counter)
        if due_at is not None and due_at < since and not server.pool.has_read_since(since):
            server.health.eject(f"as it has requests, but has made no token for {limit_s:g} s")

    async def _probe(self) -> None:
        server, started_at = self._server, self._clock()
        try:
            status, _ = await self.call("/health")
        except _CALL_ERRORS as error:
            # An engine too busy to answer a probe is alive for as long as its tokens flow.
            if not (isinstance(error, TimeoutError) and server.pool.has_read_since(started_at)):
                server.health.probe_failed(describe(error))
            return
        # A server with no such route shows by its 404 that it is there.
        if status >= 500:
            server.health.probe_failed(f"/health gave HTTP {status}")
            return
        models_due_at = self._models_read_at + server.health.settings.models_interval_s
        if not server.backend.is_up or server.cards is None or started_at >= models_due_at:
            await self.refresh_models()
        if not server.backend.is_up:
            self._metrics_due_at = 0.0
        server.health.probe_passed()

    async def _watch_load(self) -> None:
        server = self._server
        while True:
            # Uneven, so that a large fleet's pages do not all arrive in one turn of the loop.
            await asyncio.sleep(
                server.health.settings.metrics_interval_s * random.uniform(0.7, 1.3)
            )
            if server.backend.is_up and self._clock() >= self._metrics_due_at:
                await self._scrape()
                self._scheduler.run_pass()

    async def _scrape(self) -> None:
        server, found, reason = self._server, None, "no metrics of a known kind"
        try:
            status, body = await self.call("/metrics")
            if status == 200:
                found = read_metrics(body.decode(errors="replace"))
            if found is None and status < 500:
                self._metrics_due_at = self._clock() + _ABSENT_METRICS_INTERVAL_S
        except (*_CALL_ERRORS, ValueError) as error:
            reason = f"/metrics failed: {describe(error)}"
        if found is None:
            self._log_change("load", f"is routed on the proxy's own counts ({reason})")
            server.backend.take_report(None, self._clock())
            return
        adapter, report = found
        self._log_change("load", f"reports its load as {adapter.name}")
        self._tokenizer = adapter.tokenizer
        if (output_tokens := report.output_tokens or 0) != self._output_tokens:
            if output_tokens < self._output_tokens and server.backend.approximate:
                log.info("%s has restarted, so its cache is taken to be empty", server.name)
                self._scheduler.note_restart(server.backend)
            self._output_tokens, self._counted_at = output_tokens, self._clock()
        server.backend.take_report(report, self._clock())

    async def call(
        self,
        path: str,
        json: object = None,
        credentials: Mapping[str, str] | None = None,
        data: aiohttp.Payload | None = None,
    ) -> tuple[int, bytes]:
        server = self._server
        async with (
            asyncio.timeout(server.health.settings.probe_timeout_s),
            self._session.request(
                "GET" if json is None and data is None else "POST",
                URL(server.address.root + path, encoded=True),
                json=json,
                data=data,
                headers=server.auth_headers or credentials,
                ssl=server.pool.tls or True,
                allow_redirects=False,
            ) as reply,
        ):
            return reply.status, await reply.read()

    def _log_change(self, topic: str, state: str, level: int = logging.INFO) -> None:
        if self._logged.get(topic) != state:
            self._logged[topic] = state
            log.log(level, "%s %s", self._server.name, state)


def describe(error: Exception) -> str:
    return "no answer in time" if isinstance(error, TimeoutError) else str(error)
