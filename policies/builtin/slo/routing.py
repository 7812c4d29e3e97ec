"""The `slo` policies, which decide by what a request would cost in missed targets."""

import math
from collections.abc import Sequence
from typing import Annotated

from msgspec import Meta
from msgspec.structs import replace

from policies.api.policy import AdmissionPolicy, Choice, Context, Hold, Refusal, RoutingPolicy
from policies.api.request import Request
from policies.builtin.routing import PrefixLoad
from policies.builtin.slo.pricing import Option, price, with_interference
from policies.predict.interference import PRIORITY_FACTOR
from policies.scheduler.backend import BackendView

# In expected misses: worth holding a request for, and worth refusing it for.
_NOTABLE_INTERFERENCE = 0.03
_INTOLERABLE_INTERFERENCE = 0.5
_RIVALS_PER_BACKEND = 3
# In TPOT targets: the work that an engine may have ahead, and the slack kept for the last moment.
_LEAD = 2
_LAST_MOMENT = 2
# A hold is looked at again after this share of the time that it may still last.
_RECHECK_SHARE = 1 / 8

_WOULD_BREAK = Refusal(
    "would_break_targets", "Serving this now would make other requests miss their targets."
)
_WOULD_MISS = Refusal(
    "would_miss_target", "No backend could serve this request within its latency targets now."
)

_MaxHold = Annotated[float, Meta(ge=0, description="the longest wait for a better moment")]


class SloRouting(RoutingPolicy):
    """Where it costs the fewest missed targets, and at the moment when it does."""

    max_hold_ms: _MaxHold = 10_000

    def choose(
        self, request: Request, backends: Sequence[BackendView], context: Context
    ) -> Choice | Hold:
        if not context.held and all(backend.is_plainly_idle for backend in backends):
            warmest = max(backends, key=lambda backend: backend.cached_tokens(request))
            return Choice(warmest, "all are idle, and none has more of the prompt cached")
        if not (options := price(request, backends, context)):
            backend, reason = PrefixLoad().choose(request, backends, context)
            return Choice(backend, f"no cost model yet, so {reason}")
        in_time = [option for option in options if option.slack_s >= 0]
        best, *others = with_interference(in_time or options, request, context.now)
        choice = Choice(best.backend, _explain(best, others))
        if not (request.request_class.has_targets and best.is_within_reach):
            return choice

        tpot_budget_s, name, wait_s = request.tpot_budget_s, best.backend.name, best.forecast.wait_s
        hold_left_s = request.arrived_at + self.max_hold_ms / 1000 - context.now
        if (
            spare_s := min(best.slack_s - _LAST_MOMENT * tpot_budget_s, hold_left_s)
        ) < tpot_budget_s:
            return choice
        for_s = max(tpot_budget_s, spare_s * _RECHECK_SHARE)
        if (interference := best.interference.to_set_targets) > _NOTABLE_INTERFERENCE:
            return Hold(
                for_s, f"its prefill would make {interference:.2f} answers on {name} miss", choice
            )
        if (ahead_s := wait_s - _LEAD * tpot_budget_s) > 0:
            # It would only wait in the engine, where it could no longer be sent elsewhere.
            why = f"{name} has {wait_s * 1000:.0f} ms of work ahead of it"
            return Hold(min(for_s, ahead_s + tpot_budget_s), why, choice)
        return choice


def _explain(best: Option, others: list[Option]) -> str:
    forecast, late = best.forecast, "; late anywhere" if best.slack_s < 0 else ""
    runners_up = ", ".join([f"{other.backend.name} {other.cost:.3f}+" for other in others[:2]])
    return (
        f"cost {best.cost:.3f} (interference {best.interference.total:.2f}, "
        f"wait {forecast.wait_s * 1000:.0f} ms, prefill {forecast.prefill_s * 1000:.0f} ms)"
        f"{late}; runners-up: {runners_up or 'none'}"
    )


class SloAdmission(AdmissionPolicy):
    """Refuses what would miss its own targets or break those of others."""

    max_hold_ms: _MaxHold = 10_000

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
        if harmless := [
            option.backend
            for option in in_time
            if option.backend.interference(request, option.forecast, context.now).to_set_targets
            <= tolerable
        ]:
            return harmless
        hold_left_s = request.arrived_at + self.max_hold_ms / 1000 - context.now
        spare_s = min(max(option.slack_s for option in in_time), hold_left_s)
        if spare_s < request.tpot_budget_s:
            return _WOULD_BREAK
        for_s = max(request.tpot_budget_s, spare_s * _RECHECK_SHARE)
        return Hold(for_s, "its prefill would make others miss their targets", _WOULD_BREAK)


def _tolerable_interference(request: Request, num_backends: int, context: Context) -> float:
    """With many others waiting, a refusal leaves no backend idle, so it can be choosier."""
    priority = request.priority
    others = [other.priority for other in context.held]
    rivals = sum(PRIORITY_FACTOR if other > priority else other == priority for other in others)
    return _INTOLERABLE_INTERFERENCE / max(1, rivals / (_RIVALS_PER_BACKEND * num_backends)) ** 2


def _too_late(options: list[Option]) -> Refusal:
    wait_s = min(option.forecast.wait_s for option in options)
    return replace(_WOULD_MISS, retry_after_s=max(1.0, wait_s))
