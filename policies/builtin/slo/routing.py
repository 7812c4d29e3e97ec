"""The `slo` routing policy."""

import math
from collections.abc import Sequence

from policies.api import BackendView, Choice, Context, Defer, Hold, Request, RoutingPolicy
from policies.builtin.routing import PrefixLoad
from policies.builtin.slo.pricing import MaxHold, Option, next_hold_s, price, with_interference
from policies.builtin.slo.residency import with_room
from policies.builtin.slo.room import with_room_or_prefix

# The expected misses for which a request is worth holding.
_NOTABLE_INTERFERENCE = 0.03
# The expected misses for which it is held past its own target.
_INTOLERABLE_INTERFERENCE = 1.5


class SloRouting(RoutingPolicy):
    """Where it costs the fewest missed targets, and at the moment when it does."""

    binds_late = True

    max_hold_ms: MaxHold = 10_000

    def choose(
        self, request: Request, backends: Sequence[BackendView], context: Context
    ) -> Choice | Hold | Defer:
        if isinstance(roomy := with_room(request, backends, context), Defer):
            return roomy
        backends = roomy
        if not context.held and all(backend.is_idle_and_typical for backend in backends):
            warmest = max(backends, key=lambda backend: backend.cached_tokens(request))
            return Choice(warmest, "all are idle, and none has more of the prompt cached")
        backends = with_room_or_prefix(request, backends)
        if context.is_saturated or not (options := price(request, backends, context)):
            backend, reason = PrefixLoad().choose(request, backends, context)
            why = "the proxy is short of CPU" if context.is_saturated else "no cost model yet"
            return Choice(backend, f"{why}, so {reason}")
        in_time = [each for each in options if each.slack_s >= 0]
        in_time = in_time or [each for each in options if not each.is_late]
        best, *others = with_interference(in_time or options, request, context.now)
        choice = Choice(best.backend, _explain(best, others))
        interference = best.interference.to_set_targets
        if not request.request_class.has_targets or interference <= _NOTABLE_INTERFERENCE:
            return choice
        is_lost = best.is_late or interference > _INTOLERABLE_INTERFERENCE
        slack_s = math.inf if is_lost and request.may_wait_for_room else best.slack_s
        if (for_s := next_hold_s(request, slack_s, self.max_hold_ms, context.now)) is None:
            return choice
        why = f"its prefill would make {interference:.2f} answers on {best.backend.name} miss"
        return Hold(for_s, why, choice)


def _explain(best: Option, others: list[Option]) -> str:
    forecast, late = best.forecast, "; late anywhere" if best.is_late else ""
    runners_up = ", ".join([f"{other.backend.name} {other.cost:.3f}+" for other in others[:2]])
    return (
        f"cost {best.cost:.3f} (interference {best.interference.total:.2f}, "
        f"wait {forecast.wait_s * 1000:.0f} ms, prefill {forecast.prefill_s * 1000:.0f} ms)"
        f"{late}; runners-up: {runners_up or 'none'}"
    )
