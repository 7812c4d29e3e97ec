"""What sending a request to each backend would cost, in expected misses.

Every time is divided by the request's TPOT target, so the prices suit fast and slow hardware alike.
"""

import math
from collections.abc import Sequence
from operator import attrgetter
from typing import Annotated

from msgspec import Meta, Struct

from policies.api import BackendView, Context, Forecast, Interference, Request
from policies.api.backend import shortlist, tpot_risk

# Prefill uses up the fleet, which later requests pay for.
_PREFILL_PRICE = 0.15
# The price of delay to this request and to its batch, which spreads requests evenly. When long
# prompts are frequent it is reduced. That packs short requests together, and keeps some backends
# nearly idle for the long ones.
_DELAY_PRICE = 0.1
_LEAST_DELAY_PRICE = 0.0007
_COMMON_LONG_PREFILLS = 0.003
# Keeps new requests off a backend that a held prefill is waiting for.
_RESERVATION_PRICE = 1.5
# The chance that a backend comes to queue or pre-empt rises steeply as it fills.
_FILL_POWER, _MAX_FILL = 8, 1.2
# A prompt that does not fit only waits, but an answer that outgrows the cache pre-empts others.
_GROWTH_PRICE = 6

# A first token can come later than forecast by this many TPOT targets, and this share of its time.
_MARGIN_STEPS, _MARGIN_SHARE = 1.5, 0.03

_by_cost = attrgetter("cost")
# A hold is looked at again after this share of the time that it may still last.
_RECHECK_SHARE = 1 / 8

MaxHold = Annotated[float, Meta(ge=0, description="the longest wait for a better moment")]


class Option(Struct):
    """One backend that the request could go to, and what that would cost."""

    backend: BackendView
    forecast: Forecast
    cost: float
    slack_s: float
    """How much later it could be sent there and still meet its target."""
    is_late: bool
    """Whether it would miss that target even if the forecast held exactly."""
    is_within_reach: bool
    """Whether that backend could meet the targets if it had nothing else to do."""
    interference: Interference = Interference()


def price(request: Request, backends: Sequence[BackendView], context: Context) -> list[Option]:
    """The options without interference, cheapest first. There are none without a cost model."""
    now, tpot_budget_s, num_tokens = (
        context.now,
        request.tpot_budget_s,
        request.expected_output_tokens,
    )
    forecasts = {
        backend: forecast
        for backend in shortlist(request, backends)
        if (forecast := backend.forecast(request, now))
    }
    if not forecasts:
        return []
    allowed_s = (request.targets.ttft_ms or request.targets.total_ms or math.inf) / 1000
    left_s = request.arrived_at + allowed_s - now
    commonness = context.long_prefill_share / _COMMON_LONG_PREFILLS
    delay_price = _LEAST_DELAY_PRICE + _DELAY_PRICE / (1 + commonness**2)
    unit_s = max(tpot_budget_s, min([forecast.idle_step_s for forecast in forecasts.values()]))
    fastest_token_s = min([forecast.prefill_token_s for forecast in forecasts.values()])
    # Computing a prefix that many share is an investment, or one backend would get them all.
    warmest = max(forecasts, key=lambda backend: forecasts[backend].cached_tokens)
    shared_tokens = forecasts[warmest].cached_tokens
    discount = 1 - 1 / max(1, warmest.num_sharing(request)) ** 2 if shared_tokens else 0
    fill_price = 1 + _GROWTH_PRICE * num_tokens / (num_tokens + request.prompt_tokens)

    options = []
    for backend, forecast in forecasts.items():
        cached_tokens, wait_s, prefill_s = (
            forecast.cached_tokens,
            forecast.wait_s,
            forecast.prefill_s,
        )
        step_s, own_step_s = forecast.step_s, forecast.own_step_s
        load, is_tpot_reachable = backend.load, forecast.idle_step_s < tpot_budget_s
        invested_tokens = discount * (shared_tokens - cached_tokens)
        prefill_s *= 1 - invested_tokens / (request.prompt_tokens - cached_tokens)
        delay_s = wait_s + forecast.transfer_s + prefill_s * (1 + load)
        delay_s += num_tokens * (request.num_choices * step_s + load * own_step_s)
        # A second of a slower backend is that much less of the fleet.
        fleet_s = prefill_s * fastest_token_s / forecast.prefill_token_s
        cost = (_PREFILL_PRICE * fleet_s + delay_price * delay_s) / unit_s
        if num_tokens > 1 and is_tpot_reachable:
            risk = tpot_risk(step_s, tpot_budget_s)
            cost += risk + load * (risk - tpot_risk(step_s - own_step_s, tpot_budget_s))
        cost += fill_price * min(forecast.fill, _MAX_FILL) ** _FILL_POWER
        if held_s := context.held_prefill_s.get(backend):
            cost += _RESERVATION_PRICE * backend.risk(request, forecast, held_s)
        own_s = forecast.ttft_s - wait_s
        is_within_reach = is_tpot_reachable and own_s <= allowed_s
        spare_s = left_s - forecast.ttft_s
        slack_s = spare_s - _MARGIN_STEPS * tpot_budget_s - _MARGIN_SHARE * forecast.ttft_s
        options.append(Option(backend, forecast, cost, slack_s, spare_s < 0, is_within_reach))
    return sorted(options, key=_by_cost)


def with_interference(options: list[Option], request: Request, now: float) -> list[Option]:
    """Adds interference to the cost of each option that could still win, and sorts them again."""
    lowest = math.inf
    for option in options:
        if option.cost >= lowest:
            break
        lead = lowest - option.cost
        option.interference = option.backend.interference_up_to(lead, request, option.forecast, now)
        option.cost += option.interference.total
        lowest = min(lowest, option.cost)
    return sorted(options, key=_by_cost)


def next_hold_s(request: Request, slack_s: float, max_hold_ms: float, now: float) -> float | None:
    """How long to hold the request before looking again, or None if it has no time to spare."""
    spare_s = min(slack_s, request.arrived_at + max_hold_ms / 1000 - now)
    if spare_s < request.tpot_budget_s:
        return None
    return max(request.tpot_budget_s, spare_s * _RECHECK_SHARE)
