"""Prices a prefill in the answers that it would push past their TPOT target.

An answer's debt is the time it has taken beyond its target so far. A prefill adds to the debt, and
each later token pays some back, so an answer misses only if it ends before it has caught up. Old,
fast answers have credit and cost nothing; young ones cost most; those already lost cost little.
"""

from collections.abc import Mapping
from itertools import chain
from typing import NamedTuple

from policies.costs.activity import Activity
from policies.costs.stay import Forecast
from policies.request import Request
from policies.survival import MAX_TOKENS, Survival

# Of the time that a token saves against its target, later prefills take the rest.
_PAYBACK_SHARE = 0.6
# It aims a little inside the target, because forecasts err.
_AIM = 0.93
PRIORITY_FACTOR = 4


class Harm(NamedTuple):
    """Expected misses. One of a higher priority counts four times, and one of a lower a quarter."""

    total: float
    to_set_targets: float
    """Without the classes that have only the default targets."""


def harm_of(
    request: Request,
    forecast: Forecast,
    activity: Activity,
    survival: Mapping[str, Survival],
    now: float,
) -> Harm:
    steps, step_s = forecast.prefill_steps, forecast.step_s
    starts_at, priority = now + forecast.wait_s, request.priority
    duration_s = forecast.prefill_s + steps * step_s
    total = to_set_targets = 0.0
    if duration_s <= steps * activity.tightest_tpot_s:
        return Harm(total, to_set_targets)
    for stay in chain(activity.answering, activity.prefilling):
        target_s, victim = stay.tpot_target_s, stay.request
        if target_s is None or target_s <= step_s:
            continue
        if (stall_s := duration_s - steps * target_s) <= 0:
            continue
        if stay.first_token_at is None:
            made, began_at = 1.0, min(max(stay.due_at, now), starts_at)
        else:
            made, began_at = activity.tokens_made(stay), stay.first_token_at
        if not victim.streamed:  # only its total counts, so it keeps what it saved of its TTFT
            began_at = victim.arrived_at + (victim.targets.ttft_ms or 0) / 1000
        debt_s = starts_at - began_at - (made - 1) * target_s * _AIM
        if debt_s + stall_s <= 0:
            continue

        payback_s = _PAYBACK_SHARE * (target_s - step_s)
        first_missing = made + max(debt_s / payback_s, -steps * debt_s / stall_s, 1)
        last_missing = made + steps + (debt_s + stall_s) / payback_s
        cap = min(victim.max_tokens or MAX_TOKENS, MAX_TOKENS)
        if first_missing > cap:
            continue
        at_least = survival[victim.request_class.name].at_least
        beyond = at_least[int(last_missing) + 1] if last_missing < cap else 0.0
        chance = max(0.0, at_least[int(first_missing)] - beyond) / at_least[int(made)]
        if (other := victim.priority) != priority:
            chance *= PRIORITY_FACTOR if other > priority else 1 / PRIORITY_FACTOR
        total += chance
        if victim.request_class.has_targets:
            to_set_targets += chance
    return Harm(total, to_set_targets)


def risk_of(
    request: Request, forecast: Forecast, prefill_s: float, survival: Mapping[str, Survival]
) -> float:
    target_s = request.tpot_allowance_s
    if target_s is None or target_s <= forecast.step_s:
        return 0.0
    last_missing = prefill_s / (_PAYBACK_SHARE * (target_s - forecast.step_s))
    at_least = survival[request.request_class.name].at_least
    is_capped = last_missing >= min(request.max_tokens or MAX_TOKENS, MAX_TOKENS)
    return (
        max(0.0, at_least[2] - (0 if is_capped else at_least[int(last_missing) + 1])) / at_least[1]
    )
