"""What is known about one backend, and the read-only view of it that policies get."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import chain
from types import MappingProxyType
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from policies.api.request import Request
from policies.kv_cache.approximate import ApproximateCache
from policies.kv_cache.precise import PreciseCache
from policies.predict.batch_state import BatchState
from policies.predict.busy_share import BusyShare
from policies.predict.cost_model import Estimate
from policies.predict.in_flight import Forecast
from policies.predict.interference import Interference, interference_of, risk_of
from policies.predict.length_distribution import LengthDistribution
from policies.predict.transfer import Inbound, TransferCost
from policies.scheduler.knowledge import Knowledge

Role = Literal["both", "prefill", "decode"]


class EngineReport(Struct, frozen=True):
    """A server's own account of its load, from all of its clients."""

    num_running: int
    num_waiting: int
    kv_usage: float | None = None
    kv_capacity_tokens: int | None = None
    caches_prefixes: bool = True
    output_tokens: int | None = None
    """Since it started, as are the counters below."""
    offload_bytes: int | None = None
    """The size of its cache tier in CPU memory."""
    cache_query_tokens: int | None = None
    """Prompt tokens that it looked for in its cache."""
    cache_hit_tokens: int | None = None
    """Of those, the ones found on the GPU."""
    offload_hit_tokens: int | None = None
    """Of the rest, the ones found in the CPU tier or received from another server."""


class Backend:
    def __init__(self, name: str, labels: Mapping[str, str] | None = None) -> None:
        self.name = name
        self.labels = labels or {}
        self.role: Role = "both"
        self.models: frozenset[str] | None = None
        """None when any model may be sent to it."""
        self.is_up = False
        self.context_tokens: Mapping[str | None, int] = {}
        """By model, where it says."""
        self.is_draining = False
        self.ejected_until = 0.0
        self.slow_start = (0.0, 0.0)
        """When it came into service, and for how long it then takes less than its share."""
        self.approximate = ApproximateCache()
        self.precise: PreciseCache | None = None
        self.batch = BatchState(Estimate())
        self.length_distributions: Mapping[str, LengthDistribution] = defaultdict(
            LengthDistribution
        )
        self.view = BackendView(self)

        # Only leases change these.
        self.num_in_flight = 0
        self.num_remote = 0
        """Of those, the requests of other replicas."""
        self.pending_prefill_tokens = 0
        self.unreported_tokens = 0
        self.peak_in_flight = 0
        self.inbound = Inbound(TransferCost())
        self.prefill_share = BusyShare()
        self.split_share = BusyShare()
        """The part of that which is for split requests."""

        self.report: EngineReport | None = None
        self.num_reports = 0

    def join(self, knowledge: Knowledge) -> None:
        """Shares in what a fleet has learnt."""
        self.length_distributions, self.inbound.cost = (
            knowledge.length_distributions,
            knowledge.transfer_cost,
        )
        if self.batch.model.fleet is not knowledge.costs:
            self.batch.learn_afresh(knowledge.costs)

    @property
    def is_usable(self) -> bool:
        return self.is_up and not self.is_draining

    @property
    def num_own(self) -> int:
        return self.num_in_flight - self.num_remote

    def serves(self, model: str | None) -> bool:
        return model is None or self.models is None or model in self.models

    def cached_tokens(self, request: Request) -> int:
        """By its KV events while they can be trusted, and else by what was sent to it."""
        if self.precise and (tokens := self.precise.cached_tokens(request)) is not None:
            return tokens
        return self.approximate.cached_tokens(request)

    def is_settled(self, now: float) -> bool:
        return now >= self.slow_start[0] + self.slow_start[1]

    def slow_start_share(self, now: float) -> float:
        return (now - self.slow_start[0]) / self.slow_start[1] if self.slow_start[1] else 1.0

    def has_labels(self, labels: Mapping[str, str]) -> bool:
        return labels.items() <= self.labels.items()

    def take_report(self, report: EngineReport | None, now: float) -> None:
        """None means that the server gave no figures, which leaves the proxy's own counts."""
        self.report = report
        self.num_reports += 1
        # Against our peak, so that a request of ours that just ended is not taken for another's.
        num_reported = report.num_running + report.num_waiting if report else 0
        self.batch.num_foreign = max(0, num_reported - self.peak_in_flight)
        self.peak_in_flight = self.num_in_flight
        self.unreported_tokens = 0
        if report:
            self.batch.take_report(report.num_running, report.output_tokens, now)
            self.approximate.capacity_tokens = (
                report.kv_capacity_tokens if report.caches_prefixes else 0
            )


class BackendView:
    __slots__ = ("_backend",)

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    @property
    def name(self) -> str:
        return self._backend.name

    @property
    def labels(self) -> Mapping[str, str]:
        return MappingProxyType(self._backend.labels)

    @property
    def role(self) -> Role:
        return self._backend.role

    @property
    def num_in_flight(self) -> int:
        """Requests that the proxy and its replicas have there, from choice to last byte."""
        return self._backend.num_in_flight

    @property
    def load(self) -> int:
        """`num_in_flight`, plus the requests that its metrics show from other clients."""
        return self._backend.num_in_flight + self._backend.batch.num_foreign

    @property
    def pending_prefill_tokens(self) -> int:
        """Uncached prompt tokens of the requests there that have shown no first token yet."""
        return self._backend.pending_prefill_tokens

    @property
    def report(self) -> EngineReport | None:
        return self._backend.report

    def cached_tokens(self, request: Request) -> int:
        return self._backend.cached_tokens(request)

    @property
    def requests(self) -> Iterator[Request]:
        """The requests that it is computing for the proxy and its replicas."""
        batch = self._backend.batch
        return (sequence.request for sequence in chain(batch.decoding, batch.prefilling))

    @property
    def is_plainly_idle(self) -> bool:
        """It has no requests, and costs what any backend of the fleet does."""
        backend, batch = self._backend, self._backend.batch
        return not (backend.num_in_flight or batch.num_foreign or batch.model.is_unlike_fleet)

    def cached_blocks_over(self, request: Request, num_blocks: int) -> int:
        """Its match in blocks if that is over `num_blocks`, which one look-up tells, and else 0."""
        blocks, approximate = request.prompt.blocks, self._backend.approximate
        is_over = num_blocks < len(blocks) and blocks[num_blocks] in approximate.tokens_by_block
        return approximate.cached_blocks(request) if is_over else 0

    def num_sharing(self, request: Request) -> int:
        """How many of `requests` open with all that is cached there of this one."""
        if not (depth := self._backend.approximate.cached_blocks(request)):
            return 0
        last, batch = request.prompt.blocks[depth - 1], self._backend.batch
        sequences = chain(batch.decoding, batch.prefilling)
        prompts = [sequence.request.prompt.blocks for sequence in sequences]
        return sum([len(blocks) >= depth and blocks[depth - 1] == last for blocks in prompts])

    def forecast(self, request: Request, now: float) -> Forecast | None:
        """None until a few requests have taught the cost model."""
        backend = self._backend
        cache_tokens = backend.report.kv_capacity_tokens if backend.report else None
        cached_tokens = backend.cached_tokens(request)
        if request.stage != "decode":
            return backend.batch.forecast(request, cached_tokens, cache_tokens, now)
        # It has only the last token to compute, and its wait is over before the prefill is.
        alone = backend.batch.forecast(request, request.prompt_tokens - 1, None, now)
        transfer_s = backend.inbound.transfer_s(request.prompt_tokens - cached_tokens, now)
        return alone and replace(
            alone,
            cached_tokens=cached_tokens,
            wait_s=0.0,
            ttft_s=alone.ttft_s - alone.wait_s + transfer_s,
            transfer_s=transfer_s,
        )

    def interference(self, request: Request, forecast: Forecast, now: float) -> Interference:
        """How many answers there its prefill would push past their TPOT target."""
        return interference_of(
            request, forecast, self._backend.batch, self._backend.length_distributions, now
        )

    def risk(self, request: Request, forecast: Forecast, prefill_s: float) -> float:
        """That it would miss its own TPOT target there, if such a prefill followed its own."""
        return risk_of(request, forecast, prefill_s, self._backend.length_distributions)

    def kv_usage_with(self, request: Request) -> float | None:
        """The share of its KV cache in use once it has this request too, or None if unknown."""
        report = self._backend.report
        if report is None or report.kv_usage is None:
            return None
        if not report.kv_capacity_tokens:
            return report.kv_usage
        added_tokens = request.prompt_tokens - self.cached_tokens(request)
        added_tokens += self._backend.unreported_tokens + self._backend.inbound.tokens
        return report.kv_usage + added_tokens / report.kv_capacity_tokens
