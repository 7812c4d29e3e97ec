"""What the scheduler knows about one backend. Policies see it as a `BackendView`."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping

from msgspec.structs import replace

from policies.api.backend import EngineReport, Forecast, Interference, Role
from policies.api.request import Request
from policies.kv_cache.approximate import ApproximateCache
from policies.kv_cache.precise import PreciseCache
from policies.kv_cache.room import SessionRoom
from policies.kv_cache.sessions import Sessions, TurnKind
from policies.predict.batch_state import BatchState
from policies.predict.busy_share import BusyShare
from policies.predict.cost_model import CostEstimate
from policies.predict.interference import interference_of, risk_of
from policies.predict.offered_load import OfferedLoad
from policies.predict.slots import Slots
from policies.predict.transfer import Inbound, TransferCost
from policies.scheduler.capacity import Capacity
from policies.scheduler.estimates import Estimates

_SHARING_SAMPLE = 32
# Reloading a token from the CPU tier takes about this share of the time to compute it.
_RELOAD_SHARE = 0.2


class Backend:
    def __init__(self, name: str, labels: Mapping[str, str] | None = None) -> None:
        self.name = self.public_name = name
        """Operators see the first. Clients see the second, which reveals no address."""
        self.rank: int | None = None
        """Its data-parallel rank. The ranks behind one URL are backends of the same name."""
        self.labels = labels or {}
        self.role: Role = "both"
        self.is_hosted = False
        """Whether it is someone else's API, which is neither modelled nor counted as capacity."""
        self.models: frozenset[str] | None = None
        """The models that it serves, or None if any may be sent to it."""
        self.context_tokens: Mapping[str | None, int] = {}
        """The context length of each model for which it gives one."""

        # Its health sets these.
        self.is_up = self.is_draining = False
        self.ejected_until = 0.0
        self.shunned_until = 0.0
        """Until then, others are preferred because it has just refused or failed requests."""
        self.slow_start = (0.0, 0.0)
        """When it came into service, and for how long it then takes less than its share."""

        # Leases count these.
        self.num_in_flight = self.load = 0
        self.num_sequences = self.peak_sequences = 0
        """The choices of the requests in flight, each of which an engine counts as a request."""
        self.num_remote = 0
        """How many of the requests in flight are other replicas'."""
        self.unreported_tokens = 0
        """The prompt tokens that it was sent after its last report."""
        self.inbound = Inbound(TransferCost())

        # The observers of leases keep these.
        self.approximate = ApproximateCache()
        self.cpu_tier = ApproximateCache()
        """Its second cache in host memory, from which it reloads what has left the GPU."""
        self.has_cpu_tier = False
        self.tiers: tuple[ApproximateCache, ...] = (self.approximate,)
        """The models of its caches, of which the last is the largest."""
        self.precise: PreciseCache | None = None
        self.batch = BatchState(CostEstimate())
        self.prefill_share = BusyShare()
        self.demand = OfferedLoad()

        self.report: EngineReport | None = None
        self.num_reports = 0
        self.queued_tokens = 0
        """The tokens of the requests in its own queue at that report, which take no cache yet."""
        self.slots = Slots()
        self._sessions = Sessions()
        self.session_room = SessionRoom(self.keep_s)
        self._clock: Callable[[], float] = lambda: 0.0

    def join(self, estimates: Estimates, clock: Callable[[], float]) -> None:
        """Makes it share what the fleet has learnt."""
        self._clock = clock
        self.inbound.cost, self._sessions = estimates.transfer_cost, estimates.sessions
        if self.batch.model.fleet is not estimates.costs:
            self.batch.learn_afresh(estimates.costs)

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
        return self.batch.prefill_tokens and self.batch.pending_prefill_tokens(self._clock())

    @property
    def cache_tokens(self) -> int | None:
        """How many tokens of sessions it can keep, if that is known."""
        return self.tiers[-1].size.known_tokens

    @property
    def block_tokens(self) -> int:
        """The size of a block of its cache, or 0 if that is unknown."""
        return (self.report and self.report.block_tokens) or 0

    def keep_s(self, kind: TurnKind) -> float:
        """For how long a session is worth its room here after such a turn."""
        costs, pauses = self.batch.model.costs, self._sessions.pauses.get(kind)
        if not (costs and pauses and (cache_tokens := self.cache_tokens)):
            return 0.0
        tokens = min(kind.typical_tokens, cache_tokens)
        return pauses.keep_s(costs.prefill_s(tokens, tokens) * cache_tokens / tokens)

    def gpu_cached_tokens(self, request: Request) -> int:
        if self.precise and (tokens := self.precise.cached_tokens(request)) is not None:
            return tokens
        return self.approximate.cached_tokens(request)

    def serves(self, model: str | None) -> bool:
        return model is None or self.models is None or model in self.models

    def is_settled(self, now: float) -> bool:
        return now >= self.slow_start[0] + self.slow_start[1]

    def slow_start_share(self, now: float) -> float:
        started_at, duration_s = self.slow_start
        return (now - started_at) / duration_s if duration_s else 1.0

    def take_report(self, report: EngineReport | None, now: float) -> None:
        """Takes the server's metrics. With None, only the proxy's own counts are left."""
        self.report = report
        self.num_reports += 1
        self.batch.take_count(report.output_tokens if report else None, now)
        # Against our peak, so that a request of ours that just ended is not taken for another's.
        num_reported = report.num_running + report.num_waiting if report else 0
        self.batch.num_foreign = max(0, num_reported - self.peak_sequences)
        self.peak_sequences = self.num_sequences
        self.load = self.num_sequences + self.batch.num_foreign
        self.unreported_tokens = 0
        self.queued_tokens = self.batch.newest_tokens(report.num_waiting if report else 0)
        if report:
            self.demand.note_engine_queue(report.num_waiting, now)
            is_prefilling = self.batch.is_prefilling(
                min(report.num_running, self.num_sequences), now
            )
            self.slots.take_report(
                report.num_running, report.num_waiting, report.kv_usage, is_prefilling
            )
            capacity_tokens = report.kv_capacity_tokens if report.caches_prefixes else 0
            self.approximate.size.reported_tokens = capacity_tokens
            self.cpu_tier.size.set_bytes(report.offload_bytes)
            self.cpu_tier.size.reported_tokens = report.offload_tokens
            self.has_cpu_tier = bool(report.offload_tokens or self.cpu_tier.size.upper_bound)
            self.tiers = (self.approximate, self.cpu_tier)[: 1 + self.has_cpu_tier]

    def capacity(self, request: Request | None, now: float) -> Capacity:
        return Capacity(self, request, now)

    # `BackendView` describes the rest.

    @property
    def requests(self) -> Iterator[Request]:
        return (sequence.request for sequence in self.batch.sequences)

    @property
    def is_idle_and_typical(self) -> bool:
        return not (self.load or self.batch.model.is_unlike_fleet)

    def is_full_for(self, request: Request) -> bool:
        # Its size does not count, or a stream of small requests could keep a large one waiting.
        return bool(self.load) and Capacity(self, None, 0.0).is_full(can_wait=request.is_batch)

    @property
    def num_slots(self) -> int | None:
        return self.slots.limit

    def room_left_after(self, request: Request, now: float) -> float:
        return Capacity(self, request, now).session_tokens

    def kv_usage_with(self, request: Request) -> float | None:
        return Capacity(self, request, self._clock()).cache_share

    def cached_tokens(self, request: Request) -> int:
        if request.skips_cache:
            return 0
        if not (self.precise or self.has_cpu_tier):
            return self.approximate.cached_tokens(request)
        return max(self.gpu_cached_tokens(request), self.cpu_tier.cached_tokens(request))

    def has_more_cached(self, request: Request, num_tokens: int) -> bool:
        if self.precise or request.skips_cache:
            return self.cached_tokens(request) > num_tokens
        return self.tiers[-1].has_more_cached(request, num_tokens)

    def num_sharing(self, request: Request) -> int:
        if not (depth := self.tiers[-1].cached_blocks(request)):
            return 0
        last = request.prompt.blocks[depth - 1]
        sequences, weight = self.batch.sample(_SHARING_SAMPLE)
        prompts = [sequence.request.prompt.blocks for sequence in sequences]
        return round(
            weight * sum([len(each) >= depth and each[depth - 1] == last for each in prompts])
        )

    def forecast(self, request: Request, now: float) -> Forecast | None:
        if self.is_hosted:
            return None
        cached_tokens = self.cached_tokens(request)
        if request.stage != "decode":
            excess, fill = Capacity(self, request, now).excess_and_fill()
            forecast = self.batch.forecast(request, cached_tokens, excess, fill, now)
            if not (forecast and self.has_cpu_tier):
                return forecast
            reload_tokens = max(0, cached_tokens - self.gpu_cached_tokens(request))
            reload_s = reload_tokens * forecast.prefill_token_s * _RELOAD_SHARE
            return replace(forecast, ttft_s=forecast.ttft_s + reload_s, transfer_s=reload_s)
        # It has only the last token to compute, and its wait is over before the prefill is.
        alone = self.batch.forecast(request, request.prompt_tokens - 1, 0.0, 0.0, now)
        transfer_s = self.inbound.transfer_s(request.prompt_tokens - cached_tokens, now)
        return alone and replace(
            alone,
            cached_tokens=cached_tokens,
            wait_s=0.0,
            ttft_s=alone.ttft_s - alone.wait_s + transfer_s,
            transfer_s=transfer_s,
        )

    def interference(self, request: Request, forecast: Forecast, now: float) -> Interference:
        return self.interference_up_to(math.inf, request, forecast, now)

    def interference_up_to(
        self, enough: float, request: Request, forecast: Forecast, now: float
    ) -> Interference:
        return interference_of(request, forecast, self.batch, now, enough)

    def risk(self, request: Request, forecast: Forecast, prefill_s: float) -> float:
        return risk_of(request, forecast, prefill_s)


def ranks_by_name(backends: Iterable[Backend]) -> dict[str, list[Backend]]:
    """The backends of each name: its data-parallel ranks, or the only one."""
    found: dict[str, list[Backend]] = {}
    for backend in backends:
        found.setdefault(backend.name, []).append(backend)
    return found
