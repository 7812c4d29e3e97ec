"""Reads one endpoint's metrics: its load, its ranks, its token counter and whether it sleeps."""

import asyncio
import contextlib
import logging
import random
from collections.abc import Callable

from backends.adapters import SGLANG, Reading, read_metrics
from backends.endpoint import CALL_ERRORS, Endpoint, describe_error
from backends.server_info import ServerInfo, log_limits, read_server_info
from policies.scheduler.scheduler import Scheduler

log = logging.getLogger("tokenlane.backends")

_ABSENT_METRICS_INTERVAL_S = 30.0
# A page with no metrics, or with fewer ranks, is believed only after this many in a row.
_PAGES_TO_BELIEVE_A_LOSS = 5
_MAX_PAGE_BYTES = 32 << 20
_TRTLLM_PATH, _NIM_PATH = "/prometheus/metrics", "/v1/metrics"
# Where else to look, by the owner on a server's model cards. NIM may pass its engine's cards on.
_PATHS_BY_OWNER = {
    "tensorrt_llm": [_TRTLLM_PATH],
    **{owner: [_NIM_PATH] for owner in ("system", "nvidia", "vllm")},
}


class LoadWatch:
    def __init__(
        self, endpoint: Endpoint, scheduler: Scheduler, on_ranks_changed: Callable[[], None]
    ) -> None:
        self.needs_cache_salt = False
        self._endpoint = endpoint
        self._scheduler = scheduler
        self._clock = scheduler.clock
        self._on_ranks_changed = on_ranks_changed
        self._path = "/metrics"
        self._info: ServerInfo | None = None
        self._due_at = 0.0
        self._output_tokens = self._num_lacking_pages = self._num_shown_ranks = 0

    async def run(self) -> None:
        endpoint = self._endpoint
        while True:
            # The jitter keeps a large fleet's pages from all arriving in one turn of the loop.
            interval_s = endpoint.health_settings.metrics_interval_s
            await asyncio.sleep(interval_s * random.uniform(0.7, 1.3))
            if endpoint.is_up and self._clock() >= self._due_at:
                await self.read()
                self._scheduler.run_pass()

    async def read_after_outage(self) -> None:
        """Reads a server that has been down, and may have come back with another set-up."""
        self._due_at, self._info = 0.0, None
        await self.read()

    async def read(self) -> None:
        endpoint = self._endpoint
        try:
            reading = await self._fetch()
        except CALL_ERRORS as error:
            self._use_own_counts(f"{self._path} failed: {describe_error(error)}")
            return
        if self._is_in_doubt(reading):
            self._use_own_counts("its last page of metrics was unreadable or incomplete")
            return
        if reading is None:
            self._due_at = self._clock() + _ABSENT_METRICS_INTERVAL_S
            endpoint.adapter, endpoint.is_asleep = None, False
            self._set_num_ranks(1)
            self._use_own_counts("no metrics of a known kind")
            return
        endpoint.log_change("load", f"reports its load as {reading.adapter.name}")
        endpoint.adapter, endpoint.is_asleep = reading.adapter, reading.is_asleep
        if reading.is_asleep:
            endpoint.mark_down("it is asleep")
            return
        await self._find_ranks(reading)
        combined = reading.combined
        self._note_counter(combined.output_tokens or 0)
        for server in endpoint.servers:
            report = combined if server.rank is None else reading.by_rank.get(server.rank)
            server.backend.take_report(report, self._clock())

    def _is_in_doubt(self, reading: Reading | None) -> bool:
        """Whether the page lacks what the server has shown before, and may be a passing fault."""
        num_ranks = len(reading.by_rank) if reading else 0
        if not reading or (num_ranks < self._num_shown_ranks and self._endpoint.is_up):
            self._num_lacking_pages += 1
            if self._num_lacking_pages < _PAGES_TO_BELIEVE_A_LOSS:
                return True
        if reading:
            self._num_lacking_pages = 0
        self._num_shown_ranks = num_ranks
        return False

    async def _fetch(self) -> Reading | None:
        """Reads the metrics, or returns None if the server has none of a known kind."""
        status, reading = await self._fetch_page(self._path)
        if reading:
            return reading
        others = ["/metrics", *_PATHS_BY_OWNER.get(self._endpoint.models.owner, ())]
        # TensorRT-LLM has other statistics, as JSON, at /metrics.
        others += [_TRTLLM_PATH] * (status == 200)
        for path in dict.fromkeys(each for each in others if each != self._path):
            if reading := (await self._fetch_page(path))[1]:
                self._path = path
                return reading
        return None

    async def _fetch_page(self, path: str) -> tuple[int, Reading | None]:
        status, page = await self._endpoint.call(path, max_bytes=_MAX_PAGE_BYTES)
        if status >= 500:
            raise ValueError(f"HTTP {status}")
        return status, read_metrics(page.decode(errors="replace")) if status == 200 else None

    async def _find_ranks(self, reading: Reading) -> None:
        num_ranks = max(reading.by_rank) + 1 if len(reading.by_rank) > 1 else 1
        if reading.adapter is SGLANG:
            with contextlib.suppress(*CALL_ERRORS):
                self._info = self._info or await read_server_info(self._endpoint)
            if info := self._info:
                # Its page shows only the ranks of its first node.
                num_ranks = max(num_ranks, info.num_ranks)
                self._endpoint.always_gives_usage = info.stream_response_default_include_usage
                log_limits(self._endpoint, info, self.needs_cache_salt)
        self._set_num_ranks(num_ranks if self._endpoint.settings.ranks else 1)

    def _set_num_ranks(self, num_ranks: int) -> None:
        endpoint = self._endpoint
        if num_ranks != len(endpoint.servers):
            log.info("%s has %d data-parallel ranks", endpoint.name, num_ranks)
            endpoint.set_num_ranks(num_ranks)
            self._on_ranks_changed()

    def _note_counter(self, output_tokens: int) -> None:
        endpoint = self._endpoint
        if output_tokens < self._output_tokens:
            log.info("%s has restarted, so its cache is taken to be empty", endpoint.name)
            self._info = None
            for server in endpoint.servers:
                self._scheduler.note_restart(server.backend)
        if output_tokens != self._output_tokens:
            self._output_tokens, endpoint.tokens_counted_at = output_tokens, self._clock()

    def _use_own_counts(self, reason: str) -> None:
        self._endpoint.log_change("load", f"is routed on the proxy's own counts ({reason})")
        for server in self._endpoint.servers:
            server.backend.take_report(None, self._clock())
