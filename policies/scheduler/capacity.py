"""How full a backend is. Holds, priorities, sessions, pools and autoscaling all ask here."""

import math
from bisect import bisect_right
from typing import TYPE_CHECKING

from msgspec import Struct

from policies.api.request import Request

if TYPE_CHECKING:
    from policies.scheduler.backend import Backend

# Answers go on growing between two reports, and need the rest.
_USABLE_CACHE_SHARE = 0.95
# Up to this, an engine still starts a short prompt at once. Long prompts need more of a margin.
_FULL_CACHE_SHARE = 0.99
# Bursts and uneven placement take the rest.
TARGET_UTILISATION = 0.75
# Prefills come in lumps that stall answers, so they need more reserve than the rest of the load.
_PREFILL_RESERVE = 0.3
# A backlog of prefills counts as the load that would clear it in this time.
_CATCH_UP_S = 30.0
# The sizes of batch that are tried, as multiples of the present one.
_SCALES = [1.05**power for power in range(-50, 140)]


class Capacity(Struct, frozen=True):
    """A backend's load, with one more request if one is given. In each share, 1 is full."""

    backend: "Backend"
    request: Request | None
    now: float

    @property
    def slot_share(self) -> float:
        """The share of its slots in use. It is 0 until the engine has shown a limit."""
        backend = self.backend
        added = self.request.num_choices if self.request else 0
        return (backend.load + added) / (backend.slots.limit or math.inf)

    @property
    def cache_share(self) -> float | None:
        """The share of its KV cache that running requests use, or None if that is unknown."""
        backend, request = self.backend, self.request
        if (report := backend.report) is None or report.kv_usage is None:
            return None
        if not report.kv_capacity_tokens:
            return report.kv_usage
        added_tokens = backend.unreported_tokens + backend.queued_tokens + backend.inbound.tokens
        added_tokens += request.prompt_tokens - backend.cached_tokens(request) if request else 0
        return report.kv_usage + added_tokens / report.kv_capacity_tokens

    @property
    def excess(self) -> float:
        """The share of the running requests that must end before the engine starts another."""
        return self.excess_and_fill(with_growth=False)[0]

    def excess_and_fill(self, with_growth: bool = True) -> tuple[float, float]:
        """The excess, and the larger share of its slots or its cache once answers have grown."""
        if not (backend := self.backend).load:  # or the largest prompts would never start
            return 0.0, 0.0
        slot_share, cache_share = self.slot_share, self.cache_share or 0.0
        excess = max(1.0, slot_share, cache_share / _USABLE_CACHE_SHARE) - 1
        if with_growth and backend.report and backend.report.kv_capacity_tokens:
            cache_share += backend.batch.tokens_to_come / backend.report.kv_capacity_tokens
        return excess, max(slot_share, cache_share / _USABLE_CACHE_SHARE)

    def is_full(self, can_wait: bool) -> bool:
        """Whether more requests should wait in the proxy.

        For one that cannot wait without missing its target, a pre-emption is the lesser risk, so
        growth does not count. Other clients do not wait their turn in the proxy, so it may always
        have as many requests there as they do.
        """
        if self.backend.num_sequences <= self.backend.batch.num_foreign:
            return False
        if can_wait:
            return self.excess_and_fill()[1] > 1
        report, prompt_tokens = self.backend.report, self.backend.batch.mean_prompt_tokens
        prompt_share = prompt_tokens / ((report and report.kv_capacity_tokens) or math.inf)
        limit = max(_USABLE_CACHE_SHARE, _FULL_CACHE_SHARE - prompt_share)
        return self.slot_share > 1 or (self.cache_share or 0) > limit

    @property
    def free_slots(self) -> int:
        """How many more requests it is sure to start at once."""
        is_full = self.excess_and_fill()[1] > 1
        return 0 if is_full else max(0, self.backend.slots.window - self.backend.load)

    @property
    def load_share(self) -> float:
        """Its rate of requests, over the most that its slots, cache and TPOT target allow."""
        backend, batch = self.backend, self.backend.batch
        fill = max(self.slot_share, self.cache_share or 0)
        # What an engine says is queued counts as overload, and must not count twice.
        most = 1.0 if backend.report else math.inf
        if (costs := batch.model.costs) is None:  # a busy one is then neither spare nor short
            guess = 0.0 if backend.slots.limit else min(TARGET_UTILISATION, backend.load)
            return min(most, max(fill, guess))
        prefill_share = backend.prefill_share.at(self.now) + batch.queued_s / _CATCH_UP_S
        step_s = batch.step_s(costs)
        reserve = _PREFILL_RESERVE * min(1, prefill_share)
        if backend.role == "prefill" or not (backend.load and step_s) or prefill_share >= 1:
            return min(most, max(fill, prefill_share)) + reserve
        tpot_s = step_s / (1 - prefill_share)

        def tpot_at(scale: float) -> float:
            """The TPOT with `scale` times the batch, and the prefills that would come with it."""
            return batch.step_s(costs, scale) + scale * tpot_s * prefill_share

        # More backends do nothing for a target that an idle one would miss.
        target_s = (
            batch.tightest_tpot_s if costs.decode_s(1, 0) < batch.tightest_tpot_s else math.inf
        )
        scales = [each for each in _SCALES if each * fill < 1] + [1 / max(fill, 1 / _SCALES[-1])]
        scale = scales[max(0, bisect_right(scales, target_s, key=tpot_at) - 1)]
        # By Little's law, a rate is the batch over the time that each request stays in it.
        return min(most, tpot_at(scale) / (scale * tpot_s)) + reserve

    @property
    def session_tokens(self) -> float:
        """The tokens that it could still take and evict no live session."""
        assert self.request
        return self.backend.session_room.left_after(self.request, self.backend.tiers[-1], self.now)
