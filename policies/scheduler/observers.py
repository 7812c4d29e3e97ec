"""The observers that keep the scheduler's knowledge up to date as leases come and go."""

from policies.scheduler.cache_observer import CacheObserver, SessionObserver
from policies.scheduler.knowledge import Knowledge
from policies.scheduler.lease import Lease, LeaseObserver

# A request's first step follows the one that is under way when its blocks arrive.
_STEPS_TO_FIRST_TOKEN = 1.5


def observers_for(knowledge: Knowledge) -> list[LeaseObserver]:
    """The observers in order. The batch state is last, as the others read it before it changes."""
    return [
        LengthObserver(knowledge),
        TransferObserver(),
        SessionObserver(knowledge.sessions),
        CacheObserver(knowledge.prefix_index),
        BatchObserver(knowledge),
    ]


class LengthObserver(LeaseObserver):
    """Learns prompt and output lengths from usage."""

    def __init__(self, knowledge: Knowledge) -> None:
        self._knowledge = knowledge

    def on_end(self, lease: Lease, now: float) -> None:
        request, usage, knowledge = lease.request, lease.usage, self._knowledge
        prompt = request.prompt
        if usage.prompt_tokens and prompt.key_bytes and not prompt.other_tokens:
            knowledge.prompt_lengths.learn(request.model, prompt.text_bytes, usage.prompt_tokens)
        if usage.output_tokens:
            per_choice = usage.output_tokens // request.num_choices
            knowledge.output_lengths.learn(request, per_choice)
            knowledge.length_distributions[request.request_class.name].learn(per_choice)


class TransferObserver(LeaseObserver):
    """Learns how long a decode backend takes to pull a prompt's KV blocks."""

    def __init__(self) -> None:
        self._was_prefilling: dict[Lease, bool] = {}

    def on_hand_over(self, lease: Lease, now: float) -> None:
        self._was_prefilling[lease] = bool(lease.backend.batch.prefilling)

    def on_first_token(self, lease: Lease, now: float) -> None:
        if lease.request.stage != "decode" or not lease.request.streamed:
            return
        inbound = lease.backend.inbound
        if lease.handed_over_at is not None:
            # From when the link came free, or a line of transfers would pass for a slow link.
            taken_s = now - max(lease.handed_over_at, inbound.last_arrival_at)
            step_s = lease.forecast.step_s if lease.forecast else 0
            was_busy = self._was_prefilling[lease] or bool(lease.backend.batch.prefilling)
            self._learn(lease, taken_s - _STEPS_TO_FIRST_TOKEN * step_s, was_busy, now)
        inbound.last_arrival_at = now

    def on_end(self, lease: Lease, now: float) -> None:
        was_busy = self._was_prefilling.pop(lease, False)
        # For a reply that is not streamed, only the engine can tell how long the transfer took.
        if lease.usage.transfer_s is not None and not lease.request.streamed:
            self._learn(lease, lease.usage.transfer_s, was_busy, now)

    def _learn(self, lease: Lease, taken_s: float, is_upper_bound: bool, now: float) -> None:
        cost, tokens = lease.backend.inbound.cost, lease.uncached_tokens
        if not (is_upper_bound and cost.tokens and taken_s > tokens * cost.token_s(now)):
            cost.learn(tokens, max(0.0, taken_s), now)


class BatchObserver(LeaseObserver):
    """Keeps each backend's batch state, from which the cost model learns."""

    def __init__(self, knowledge: Knowledge) -> None:
        self._knowledge = knowledge

    def on_arrival(self, lease: Lease, now: float) -> None:
        request, backend, forecast = lease.request, lease.backend, lease.forecast
        if request.stage == "decode":
            lease.sequence = backend.batch.take_over(request, lease.token_times or {}, now)
        else:
            lease.sequence = backend.batch.start(request, lease.cached_tokens, forecast, now)
        lease.sequence.is_remote, lease.sequence.guess = lease.is_remote, lease.guess
        if forecast and request.stage != "decode":
            backend.prefill_share.add(forecast.prefill_s, now)
            if request.stage == "prefill":
                backend.split_share.add(forecast.prefill_s, now)
            else:
                self._knowledge.long_prefills.note(forecast.prefill_s, request.tpot_budget_s, now)

    def on_first_token(self, lease: Lease, now: float) -> None:
        if lease.sequence and lease.request.stage != "decode":
            lease.sequence.token_times = lease.token_times or {}
            lease.backend.batch.first_token(lease.sequence, now)

    def on_end(self, lease: Lease, now: float) -> None:
        if lease.sequence:
            # A resumption's usage counts other backends' tokens too.
            output_tokens = None if lease.request.is_resumption else lease.usage.output_tokens
            lease.backend.batch.end(lease.sequence, output_tokens, now)
