"""Predicts how many running requests a prefill would push past their TPOT target.

A request's debt is the time that it has taken beyond its target so far. A prefill adds to the debt
and each later token pays some back, so a request misses only if it ends before it has caught up.
Old, fast requests have credit and cost nothing, and young ones cost most.
"""

import math

from policies.api.backend import Forecast, Interference
from policies.api.request import Request
from policies.predict.batch_state import BatchState

# Of the time that a token saves against its target, later prefills take the rest.
_PAYBACK_SHARE = 0.3
_PRIORITY_FACTOR = 4
_MEAN_OVER_MEDIAN = 1 / math.log(2)
# A larger batch is sampled, so that a decision costs the same under any load.
_MAX_SEQUENCES = 32


def interference_of(
    request: Request,
    forecast: Forecast,
    batch: BatchState,
    now: float,
    enough: float,
) -> Interference:
    steps, step_s = forecast.prefill_steps, forecast.step_s
    starts_at, priority = now + forecast.wait_s, request.priority
    duration_s = forecast.prefill_s + steps * step_s
    total = to_set_targets = 0.0
    if duration_s <= steps * batch.tightest_tpot_s:
        return Interference(total, to_set_targets)
    sequences, weight = batch.sample(_MAX_SEQUENCES)
    for sequence in sequences:
        target_s, victim = sequence.tpot_target_s, sequence.request
        if target_s is None or target_s <= step_s:
            continue
        if (stall_s := duration_s - steps * target_s) <= 0:
            continue
        if sequence.first_token_at is None:
            made, began_at = 1.0, min(max(sequence.due_at, now), starts_at)
        else:
            made, began_at = batch.tokens_made(sequence), sequence.first_token_at
        allowed_s = (victim.targets.ttft_ms or 0) / 1000
        if not victim.streamed:  # only its total counts, so it keeps what it saved of its TTFT
            began_at = victim.arrived_at + allowed_s
        elif began_at - victim.arrived_at > allowed_s > 0:
            continue  # it has missed already
        debt_s = starts_at - began_at - (made - 1) * target_s
        if debt_s + stall_s <= 0:
            continue

        payback_s = _PAYBACK_SHARE * (target_s - step_s)
        # With debt, it would miss anyway if it ended soon. With credit, the stall uses that first.
        spared = debt_s / payback_s if debt_s > 0 else -steps * debt_s / stall_s
        first_missing = made + spared if spared > 1 else made + 1
        last_missing = made + steps + (debt_s + stall_s) / payback_s
        if (chance := _chance_of_ending(victim, made, first_missing, last_missing)) <= 0:
            continue
        if victim.priority != priority:
            chance *= _PRIORITY_FACTOR if victim.priority > priority else 1 / _PRIORITY_FACTOR
        total += chance
        if victim.request_class.has_targets:
            to_set_targets += chance
        if weight * total > enough:
            break
    return Interference(weight * total, weight * to_set_targets)


def risk_of(
    request: Request,
    forecast: Forecast,
    prefill_s: float,
) -> float:
    target_s = request.tpot_allowance_s
    if target_s is None or target_s <= forecast.step_s:
        return 0.0
    last_missing = prefill_s / (_PAYBACK_SHARE * (target_s - forecast.step_s))
    return _chance_of_ending(request, 1, 2, last_missing)


def _chance_of_ending(request: Request, made: float, first: float, last: float) -> float:
    """The chance that an answer which has `made` tokens ends with between `first` and `last`."""
    if first > (cap := request.max_tokens or math.inf):
        return 0.0
    # Lengths have a long tail, so what is left of an answer does not shrink as it goes on.
    mean = _MEAN_OVER_MEDIAN * max(1, request.expected_output_tokens)
    beyond = math.exp((made - last - 1) / mean) if last < cap else 0.0
    return max(0.0, math.exp((made - first) / mean) - beyond)
