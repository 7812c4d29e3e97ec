"""The observers that keep the scheduler's estimates up to date as leases come and go."""

from policies.kv_cache.hits import ExpectedHit
from policies.scheduler.estimates import Estimates
from policies.scheduler.lease import Lease, LeaseObserver

# A request's first step follows the one that is under way when its blocks arrive.
_STEPS_TO_FIRST_TOKEN = 1.5
# In TPOT targets: the part of a prefill that harms nobody, and for how long a longer one counts.
_HARMLESS_PREFILL, _LONG_PREFILL_MEMORY = 10, 2000
# A first token shows a miss if it is late by this share of the time that computing would take.
_LATE_SHARE = 0.5


class CacheLearner(LeaseObserver):
    """Keeps the sessions and the indexes of each backend's cache."""

    def __init__(self, estimates: Estimates) -> None:
        self._index, self._sessions = estimates.prefix_index, estimates.sessions

    def on_arrival(self, lease: Lease, now: float) -> None:
        """Stores the prompt at once, so that a burst with one prefix follows its first request."""
        backend, request = lease.backend, lease.request
        if backend.is_hosted:
            return
        if request.stage != "decode" and lease.cached_tokens:
            _expect_hit(lease)
        if request.session and request.stage != "prefill":
            lease.turn = self._sessions.begin_turn(request, request.session)
        kind = lease.turn.kind if lease.turn else None
        lease.pins = [self._index.pin(cache, request, kind, now) for cache in backend.tiers]
        if backend.precise and not lease.is_remote:
            lease.reason += f"; {backend.precise.expect(request)}"

    def on_first_token(self, lease: Lease, now: float) -> None:
        if lease.backend.precise and lease.request.stage != "decode":
            lease.backend.precise.note_computed(lease.request, now)
        if (hit := lease.expected_hit) and hit.found_tokens is None and not lease.is_remote:
            hit.found_tokens = _tokens_found_by_timing(lease, hit, now)

    def on_end(self, lease: Lease, now: float) -> None:
        backend, request, usage = lease.backend, lease.request, lease.usage
        if lease.turn:
            self._sessions.end_turn(lease.turn, lease.ending != "fail", now)
            if lease.ending == "finish" and not lease.is_remote:
                cached_tokens = (
                    lease.cached_tokens if usage.cached_tokens is None else usage.cached_tokens
                )
                self._sessions.note_cached(lease.turn.session, cached_tokens)
        was_computed = lease.ending == "finish" or _has_prefilled(lease, now)
        if (hit := lease.expected_hit) and was_computed:
            if usage.cached_tokens is not None and usage.prompt_tokens:
                hit.found_tokens = usage.cached_tokens * hit.prompt_tokens // usage.prompt_tokens
            if hit.found_tokens is not None:
                hit.teach(backend.tiers[-1], hit.found_tokens, backend.block_tokens)
        for pin in filter(None, lease.pins):
            self._index.unpin(pin, usage.output_tokens or 0 if was_computed else None, now)
        if backend.precise:
            if lease.ending == "finish":
                backend.precise.note_computed(request, now)
            backend.precise.withdraw(request)


def _expect_hit(lease: Lease) -> None:
    backend, request, cache = lease.backend, lease.request, lease.backend.tiers[-1]
    hit = ExpectedHit.of(request, cache, cache.cached_tokens(request))
    is_exact = backend.precise and backend.precise.cached_tokens(request) is not None
    if is_exact and not backend.has_cpu_tier:
        # The room in a cache is judged by the approximate index, so that learns from the events.
        if hit.is_in_doubt:
            hit.teach(cache, lease.cached_tokens, backend.block_tokens)
        return
    lease.expected_hit = hit if hit.is_in_doubt else None


def _tokens_found_by_timing(lease: Lease, hit: ExpectedHit, now: float) -> int | None:
    """The cached tokens as the time to the first token shows them: all of its own, or none."""
    costs, forecast, sequence = lease.backend.batch.model.costs, lease.forecast, lease.sequence
    if not (costs and forecast and sequence) or lease.backend.capacity(None, now).slot_share > 1:
        return None
    recompute_s = costs.prefill_s(hit.cached_tokens - hit.shared_tokens, hit.cached_tokens)
    if recompute_s < forecast.ttft_s - forecast.wait_s:
        return None  # a miss could not be told from noise
    is_miss = now - sequence.due_at > _LATE_SHARE * recompute_s
    return hit.shared_tokens if is_miss else hit.cached_tokens


def _has_prefilled(lease: Lease, now: float) -> bool:
    """Whether the backend finished the prefill of a request that was not served whole."""
    if lease.token_times is not None:
        return True
    if lease.ending == "fail" or lease.request.streamed:
        return False
    lease.backend.batch.advance(now)
    return lease.is_decoding


class BatchLearner(LeaseObserver):
    """Keeps each backend's batch state, from which the cost model learns, and learns lengths."""

    def __init__(self, estimates: Estimates) -> None:
        self._estimates = estimates

    def on_arrival(self, lease: Lease, now: float) -> None:
        request, backend, forecast = lease.request, lease.backend, lease.forecast
        if backend.is_hosted:
            return
        if request.stage == "decode":
            lease.sequence = backend.batch.take_over(request, lease.token_times or {}, now)
        else:
            lease.sequence = backend.batch.start(request, lease.cached_tokens, forecast, now)
        lease.sequence.is_remote = lease.is_remote
        backend.demand.note_sent(request.num_choices, now)
        if forecast and request.stage != "decode":
            backend.prefill_share.add(forecast.prefill_s, now)
            budget_s = request.tpot_budget_s
            excess_s = forecast.prefill_s - _HARMLESS_PREFILL * budget_s
            if request.stage == "whole" and excess_s > 0:
                self._estimates.long_prefills.add(excess_s, now, _LONG_PREFILL_MEMORY * budget_s)

    def on_first_token(self, lease: Lease, now: float) -> None:
        if lease.sequence and lease.request.stage != "decode":
            lease.sequence.token_times = lease.token_times or {}
            lease.backend.batch.first_token(lease.sequence, now)

    def on_end(self, lease: Lease, now: float) -> None:
        request, usage, prompt = lease.request, lease.usage, lease.request.prompt
        if lease.sequence:
            # A resumption's usage counts other backends' tokens too.
            output_tokens = None if request.is_resumption else usage.output_tokens
            lease.backend.batch.end(lease.sequence, output_tokens, now)
        if usage.prompt_tokens and prompt.key_bytes:
            self._estimates.prompt_lengths.learn_usage(request.model, prompt, usage.prompt_tokens)
        if usage.output_tokens:
            self._estimates.output_lengths.learn(
                request, usage.output_tokens // request.num_choices
            )


class TransferLearner(LeaseObserver):
    """Learns how long a decode backend takes to pull a prompt's KV blocks."""

    def on_hand_over(self, lease: Lease, now: float) -> None:
        lease.met_a_prefill = bool(lease.backend.batch.prefilling)

    def on_first_token(self, lease: Lease, now: float) -> None:
        if lease.request.stage != "decode" or not lease.request.streamed:
            return
        inbound = lease.backend.inbound
        if lease.handed_over_at is not None:
            # From when the link came free, or a line of transfers would pass for a slow link.
            taken_s = now - max(lease.handed_over_at, inbound.last_arrival_at)
            step_s = lease.forecast.step_s if lease.forecast else 0
            lease.met_a_prefill |= bool(lease.backend.batch.prefilling)
            self._learn(lease, taken_s - _STEPS_TO_FIRST_TOKEN * step_s, now)
        inbound.last_arrival_at = now

    def on_end(self, lease: Lease, now: float) -> None:
        # For a reply that is not streamed, only the engine can tell how long the transfer took.
        if lease.usage.transfer_s is not None and not lease.request.streamed:
            self._learn(lease, lease.usage.transfer_s, now)

    def _learn(self, lease: Lease, taken_s: float, now: float) -> None:
        """Behind a prefill, the time is only an upper bound."""
        cost, tokens = lease.backend.inbound.cost, lease.uncached_tokens
        if not (lease.met_a_prefill and cost.tokens and taken_s > tokens * cost.token_s(now)):
            cost.learn(tokens, max(0.0, taken_s), now)
