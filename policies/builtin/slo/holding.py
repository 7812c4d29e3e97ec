"""What the two `slo` policies have in common when they put a request on hold."""

from typing import Annotated

from msgspec import Meta

from policies.api import Request

# A hold is looked at again after this share of the time that it may still last.
_RECHECK_SHARE = 1 / 8

MaxHold = Annotated[float, Meta(ge=0, description="the longest wait for a better moment")]


def next_hold_s(request: Request, slack_s: float, max_hold_ms: float, now: float) -> float | None:
    """How long to hold the request before looking again, or None if it has no time to spare."""
    spare_s = min(slack_s, request.arrived_at + max_hold_ms / 1000 - now)
    if spare_s < request.tpot_budget_s:
        return None
    return max(request.tpot_budget_s, spare_s * _RECHECK_SHARE)
