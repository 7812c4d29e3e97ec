"""What sending a request to each backend would cost, in expected misses.

Every time is divided by the request's TPOT target, so the prices suit fast and slow hardware alike.
"""

import math
from collections.abc import Sequence
from operator import attrgetter

from msgspec import Struct

from policies.api import BackendView, Context, Forecast, Interference, Request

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
_FORECAST_MARGIN = 1.05
_SMALL_FLEET = 12
_SHORTLIST, _NUM_CLEAREST = 8, 4

_by_cost = attrgetter("cost")


class Option(Struct):
    """One backend that the request could go to, and what that would cost."""

    backend: BackendView
    forecast: Forecast
    cost: float
    slack_s: float
    """How much later it could be sent there and still meet its target."""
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
        for backend in _shortlist(request, backends)
        if (forecast := backend.forecast(request, now))
    }
    if not forecasts:
        return []
    allowed_s = (request.targets.ttft_ms or request.targets.total_ms or math.inf) / 1000
    left_s = request.arrived_at + allowed_s - now - tpot_budget_s / 2
    commonness = context.long_prefill_share / _COMMON_LONG_PREFILLS
    delay_price = _LEAST_DELAY_PRICE + _DELAY_PRICE / (1 + commonness**2)
    unit_s = max(tpot_budget_s, min([forecast.idle_step_s for forecast in forecasts.values()]))
    fastest_token_s = min([forecast.prefill_token_s for forecast in forecasts.values()])
    # Computing a prefix that many share is an investment, or one backend would get them all.
    warmest = max(forecasts, key=lambda backend: forecasts[backend].cached_tokens)
    shared_tokens = forecasts[warmest].cached_tokens
    discount = 1 - 1 / max(1, warmest.num_sharing(request)) ** 2 if shared_tokens else 0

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
        delay_s += num_tokens * (step_s + load * own_step_s)
        # A second of a slower backend is that much less of the fleet.
        fleet_s = prefill_s * fastest_token_s / forecast.prefill_token_s
        cost = (_PREFILL_PRICE * fleet_s + delay_price * delay_s) / unit_s
        if num_tokens > 1 and is_tpot_reachable:
            # The nearer a step is to the target, the likelier every answer is to miss.
            risk = min(1, step_s / tpot_budget_s) ** 4
            cost += risk + load * (risk - min(1, (step_s - own_step_s) / tpot_budget_s) ** 4)
        if held_s := context.held_prefill_s.get(backend):
            cost += _RESERVATION_PRICE * backend.risk(request, forecast, held_s)
        own_s = _FORECAST_MARGIN * (forecast.ttft_s - wait_s)
        is_within_reach = is_tpot_reachable and own_s <= allowed_s
        options.append(Option(backend, forecast, cost, left_s - wait_s - own_s, is_within_reach))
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


def _shortlist(request: Request, backends: Sequence[BackendView]) -> Sequence[BackendView]:
    """The backends worth pricing: in a large fleet, the warmest and the least busy."""
    if len(backends) <= _SMALL_FLEET:
        return backends
    by_load = sorted(backends, key=attrgetter("load"))
    warmer, deepest = [], 0
    for backend in by_load:
        if backend.has_more_cached(request, deepest):
            warmer.append(backend)
            deepest = backend.cached_tokens(request)
    clearest = sorted(by_load, key=attrgetter("pending_prefill_tokens"))[:_NUM_CLEAREST]
    return list(dict.fromkeys([*warmer[-2:], *clearest, *by_load[:_SHORTLIST]]))[:_SHORTLIST]
