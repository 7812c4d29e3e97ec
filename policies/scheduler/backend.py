"""What the scheduler knows about one backend."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping

from msgspec.structs import replace

from policies.api.backend import BackendView, EngineReport, Forecast, Interference, Role
from policies.api.request import Request
from policies.kv_cache.approximate import ApproximateCache
from policies.kv_cache.cpu_tier import CpuTier
from policies.kv_cache.guesses import HitCounters
from policies.kv_cache.precise import PreciseCache
from policies.kv_cache.room import Room
from policies.kv_cache.sessions import Kind, Sessions
from policies.predict.batch_state import BatchState
from policies.predict.busy_share import BusyShare
from policies.predict.cost_model import Estimate
from policies.predict.interference import interference_of, risk_of
from policies.predict.length_distribution import LengthDistribution
from policies.predict.slots import Slots
from policies.predict.transfer import Inbound, TransferCost
from policies.scheduler.knowledge import Knowledge

_SHARING_SAMPLE = 32


class Backend:
    def __init__(self, name: str, labels: Mapping[str, str] | None = None) -> None:
        self.name = name
        self.rank: int | None = None
        """Its data-parallel rank. The ranks behind one URL are backends of the same name."""
        self.labels = labels or {}
        self.role: Role = "both"
        self.models: frozenset[str] | None = None
        """The models that it serves, or None if any may be sent to it."""
        self.context_tokens: Mapping[str | None, int] = {}
        """The context length of each model for which it gives one."""
        self.view = BackendView(self)

        # Its health sets these.
        self.is_up = self.is_draining = False
        self.ejected_until = 0.0
        self.shunned_until = 0.0
        """Until then, others are preferred because it has just refused or failed requests."""
        self.slow_start = (0.0, 0.0)
        """When it came into service, and for how long it then takes less than its share."""

        # Leases count these.
        self.num_in_flight = self.peak_in_flight = 0
        self.num_remote = 0
        """How many of the requests in flight are other replicas'."""
        self.unreported_tokens = 0
        """The prompt tokens that it was sent after its last report."""
        self.inbound = Inbound(TransferCost())

        # The observers of leases keep these.
        self.approximate = ApproximateCache()
        self.cpu_tier = CpuTier()
        self.has_cpu_tier = False
        self.tiers: tuple[ApproximateCache, ...] = (self.approximate,)
        """The models of its caches, of which the last is the largest."""
        self.hit_counters = HitCounters()
        self.precise: PreciseCache | None = None
        self.batch = BatchState(Estimate())
        self.prefill_share = BusyShare()
        self.split_share = BusyShare()
        """The part of `prefill_share` that is for disaggregated requests."""

        self.report: EngineReport | None = None
        self.num_reports = 0
        self.slots = Slots()
        self._lengths: Mapping[str, LengthDistribution] = defaultdict(LengthDistribution)
        self._sessions = Sessions()
        self._room = Room(self.keep_s)
        self._clock: Callable[[], float] = lambda: 0.0

    def join(self, knowledge: Knowledge, clock: Callable[[], float]) -> None:
        """Makes it share what the fleet has learnt."""
        self._lengths, self._clock = knowledge.length_distributions, clock
        self.inbound.cost, self._sessions = knowledge.transfer_cost, knowledge.sessions
        if self.batch.model.fleet is not knowledge.costs:
            self.batch.learn_afresh(knowledge.costs)

    @property
    def key(self) -> str:
        """Its name with its rank, which no other backend has."""
        return self.name if self.rank is None else f"{self.name}/{self.rank}"

    @property
    def is_usable(self) -> bool:
        return self.is_up and not self.is_draining

    @property
    def num_own(self) -> int:
        return self.num_in_flight - self.num_remote

    @property
    def pending_prefill_tokens(self) -> int:
        batch = self.batch
        if batch.prefilling and not batch.prefilling[0].request.streamed:
            batch.advance(self._clock())  # no first token will show that its prefill has ended
        return batch.prefill_tokens

    @property
    def cache_tokens(self) -> int | None:
        """How many tokens of sessions it can keep, if that is known."""
        return self.tiers[-1].capacity.known_tokens

    def keep_s(self, kind: Kind) -> float:
        """For how long a session is worth its room here after such a turn."""
        costs, returns = self.batch.model.costs, self._sessions.returns.get(kind)
        if not (costs and returns and (cache_tokens := self.cache_tokens)):
            return 0.0
        tokens = min(kind.typical_tokens, cache_tokens)
        return returns.keep_s(costs.prefill_s(tokens, tokens) * cache_tokens / tokens)

    def gpu_cached_tokens(self, request: Request) -> int:
        if self.precise and (tokens := self.precise.cached_tokens(request)) is not None:
            return tokens
        return self.approximate.cached_tokens(request)

    def serves(self, model: str | None) -> bool:
        return model is None or self.models is None or model in self.models

    def has_labels(self, labels: Mapping[str, str]) -> bool:
        return labels.items() <= self.labels.items()

    def is_settled(self, now: float) -> bool:
        return now >= self.slow_start[0] + self.slow_start[1]

    def slow_start_share(self, now: float) -> float:
        started_at, duration_s = self.slow_start
        return (now - started_at) / duration_s if duration_s else 1.0

    def take_report(self, report: EngineReport | None, now: float) -> None:
        """Takes the server's metrics. With None, only the proxy's own counts are left."""
        self.report = report
        self.num_reports += 1
        # Against our peak, so that a request of ours that just ended is not taken for another's.
        num_reported = report.num_running + report.num_waiting if report else 0
        self.batch.num_foreign = max(0, num_reported - self.peak_in_flight)
        self.peak_in_flight = self.num_in_flight
        self.unreported_tokens = 0
        if report:
            is_prefilling = len(self.batch.decoding) < min(report.num_running, self.num_in_flight)
            self.slots.take_report(
                report.num_running, report.num_waiting, report.kv_usage, is_prefilling
            )
            self.batch.take_report(report.num_running, report.output_tokens, now)
            capacity_tokens = report.kv_capacity_tokens if report.caches_prefixes else 0
            self.approximate.capacity.reported_tokens = capacity_tokens
            self.cpu_tier.set_size(report.offload_bytes)
            self.has_cpu_tier = bool(self.cpu_tier.cache.capacity.upper_bound)
            self.tiers = (self.approximate, self.cpu_tier.cache)[: 1 + self.has_cpu_tier]
            self.hit_counters.take_report(report)

    # `BackendView` describes the rest.

    def cached_tokens(self, request: Request) -> int:
        tokens = self.gpu_cached_tokens(request)
        return (
            max(tokens, self.cpu_tier.cache.cached_tokens(request)) if self.has_cpu_tier else tokens
        )

    def has_more_cached(self, request: Request, num_tokens: int) -> bool:
        if self.precise:
            return self.cached_tokens(request) > num_tokens
        return self.tiers[-1].has_more_cached(request, num_tokens)

    def room_left_after(self, request: Request, now: float) -> float:
        return self._room.left_after(request, self.tiers[-1], now)

    def num_sharing(self, request: Request) -> int:
        if not (depth := self.tiers[-1].cached_blocks(request)):
            return 0
        last = request.prompt.blocks[depth - 1]
        sequences, weight = self.batch.sample(_SHARING_SAMPLE)
        prompts = [sequence.request.prompt.blocks for sequence in sequences]
        return round(
            weight * sum([len(each) >= depth and each[depth - 1] == last for each in prompts])
        )

    def kv_usage_with(self, request: Request) -> float | None:
        report = self.report
        if report is None or report.kv_usage is None:
            return None
        if not report.kv_capacity_tokens:
            return report.kv_usage
        added_tokens = request.prompt_tokens - self.cached_tokens(request)
        added_tokens += self.unreported_tokens + self.inbound.tokens
        return report.kv_usage + added_tokens / report.kv_capacity_tokens

    def forecast(self, request: Request, now: float) -> Forecast | None:
        cached_tokens = self.cached_tokens(request)
        if request.stage != "decode":
            cache_tokens = self.report.kv_capacity_tokens if self.report else None
            forecast = self.batch.forecast(request, cached_tokens, cache_tokens, now)
            if not (forecast and self.has_cpu_tier):
                return forecast
            reload_tokens = cached_tokens - self.gpu_cached_tokens(request)
            reload_s = self.cpu_tier.reload_s(reload_tokens, forecast.prefill_token_s)
            return replace(forecast, ttft_s=forecast.ttft_s + reload_s, transfer_s=reload_s)
        # It has only the last token to compute, and its wait is over before the prefill is.
        alone = self.batch.forecast(request, request.prompt_tokens - 1, None, now)
        transfer_s = self.inbound.transfer_s(request.prompt_tokens - cached_tokens, now)
        return alone and replace(
            alone,
            cached_tokens=cached_tokens,
            wait_s=0.0,
            ttft_s=alone.ttft_s - alone.wait_s + transfer_s,
            transfer_s=transfer_s,
        )

    def interference(
        self, request: Request, forecast: Forecast, now: float, enough: float
    ) -> Interference:
        return interference_of(request, forecast, self.batch, self._lengths, now, enough)

    def risk(self, request: Request, forecast: Forecast, prefill_s: float) -> float:
        return risk_of(request, forecast, prefill_s, self._lengths)


def ranks_by_name(backends: Iterable[Backend]) -> dict[str, list[Backend]]:
    """The backends of each name: its data-parallel ranks, or the only one."""
    found: dict[str, list[Backend]] = {}
    for backend in backends:
        found.setdefault(backend.name, []).append(backend)
    return found
