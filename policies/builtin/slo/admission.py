"""The `slo` admission policy."""

import math
from collections.abc import Sequence

from msgspec.structs import replace

from policies.api import AdmissionPolicy, BackendView, Context, Hold, Refusal, Request
from policies.builtin.slo.pricing import MaxHold, Option, next_hold_s, price

# The expected misses for which a request is refused.
_INTOLERABLE_INTERFERENCE = 0.5
_RIVALS_PER_BACKEND = 3
_HIGHER_PRIORITY_WEIGHT = 4

_WOULD_BREAK = Refusal(
    "would_break_targets",
    "Serving this now would make other requests miss their targets.",
    is_overload=True,
)
_WOULD_MISS = Refusal(
    "would_miss_target",
    "No backend could serve this request within its latency targets now.",
    is_overload=True,
)


class SloAdmission(AdmissionPolicy):
    """Refuses what would miss its own targets or break those of others."""

    max_hold_ms: MaxHold = 10_000

    def admit(
        self, request: Request, backends: Sequence[BackendView], context: Context
    ) -> Sequence[BackendView] | Refusal | Hold:
        if not request.request_class.has_targets:
            return backends
        if not (options := price(request, backends, context)):
            return backends
        if not any(option.is_within_reach for option in options):
            # Refusing all would help nobody, so it only keeps the line from growing.
            longest_s = (request.targets.ttft_ms or math.inf) / 1000
            soon = [option.backend for option in options if option.forecast.wait_s <= longest_s]
            return soon or _too_late(options)

        tpot_budget_s = request.tpot_allowance_s or math.inf
        in_time = [
            each for each in options if each.slack_s >= 0 and each.forecast.step_s < tpot_budget_s
        ]
        if not in_time:
            # An idle backend takes anything, or a wrong forecast could never be put right.
            return [backend for backend in backends if not backend.load] or _too_late(options)
        tolerable = _tolerable_interference(request, len(backends), context)
        # Going ahead of a more urgent request that is held would make that one late.
        is_outranked = any(other.priority > request.priority for other in context.held)
        if harmless := [
            option.backend
            for option in in_time
            if option.backend.interference(request, option.forecast, context.now).to_set_targets
            <= tolerable
            and not (is_outranked and context.held_prefill_s.get(option.backend))
        ]:
            return harmless
        slack_s = max(option.slack_s for option in in_time)
        if (for_s := next_hold_s(request, slack_s, self.max_hold_ms, context.now)) is None:
            return _WOULD_BREAK
        return Hold(for_s, "its prefill would make others miss their targets", _WOULD_BREAK)


def _tolerable_interference(request: Request, num_backends: int, context: Context) -> float:
    """The most misses that it may cause: fewer when many others wait to take its place."""
    priority = request.priority
    others = [other.priority for other in context.held]
    rivals = sum(
        _HIGHER_PRIORITY_WEIGHT if other > priority else other == priority for other in others
    )
    return _INTOLERABLE_INTERFERENCE / max(1, rivals / (_RIVALS_PER_BACKEND * num_backends)) ** 2


def _too_late(options: list[Option]) -> Refusal:
    wait_s = min(option.forecast.wait_s for option in options)
    return replace(_WOULD_MISS, retry_after_s=max(1.0, wait_s))
