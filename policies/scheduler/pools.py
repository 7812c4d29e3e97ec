"""Decides whether a request is disaggregated, and which backends each stage may use."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from policies.api import Context, Forecast, Request
from policies.api.backend import shortlist, tpot_risk
from policies.scheduler.backend import Backend
from policies.scheduler.rules import SplitMode
from policies.scheduler.waits import WAIT_FOR_DECODE_ROOM, Wait

_LONG_PROMPT_TOKENS = 2048  # until there are costs to go by
_TYPICAL_SPLIT_TOKENS = 16_384
# vLLM keeps a prefill's blocks for 30 s.
_MAX_LINK_BACKLOG_S = 10.0
# While a decoder computes a prompt, new requests crowd onto the others.
_CROWDING_PRICE = 0.05
# The price of a decode on a prefill backend, in expected misses.
_LENDING_PRICE = 0.15


class Colocated(NamedTuple):
    backends: Sequence[Backend]
    reason: str = ""


class Disaggregated(NamedTuple):
    prefill: Request
    prefillers: Sequence[Backend]
    decode: Request
    decoders: Sequence[Backend]
    reason: str = "split"


Plan = Colocated | Disaggregated | Wait


def plan(request: Request, backends: Sequence[Backend], mode: SplitMode, context: Context) -> Plan:
    prefillers, decoders = _pools(backends, context.now)
    if mode == "never" or not (prefillers and decoders):
        return Colocated(backends if mode == "never" else decoders or backends)
    roomy = [each for each in decoders if request.may_split and _has_room(each, request, context)]
    if mode == "auto":
        return _cheapest(request, prefillers, decoders, roomy, context)
    if not request.may_split:
        return Colocated(decoders)
    return _disaggregated(request, prefillers, roomy, context) if roomy else WAIT_FOR_DECODE_ROOM


def _cheapest(
    request: Request,
    prefillers: list[Backend],
    decoders: list[Backend],
    roomy: list[Backend],
    context: Context,
) -> Colocated | Disaggregated:
    everywhere = [*decoders, *prefillers]
    is_in_transit = any(each.inbound.num_requests for each in decoders)
    if (colocated := _best(request, decoders, context)) is None:
        cached_tokens = max([each.cached_tokens(request) for each in decoders])
        if request.prompt_tokens - cached_tokens <= _LONG_PROMPT_TOKENS:
            return Colocated(decoders, "whole, as its prompt is short")
        if roomy and not is_in_transit:
            return _disaggregated(request, prefillers, roomy, context)._replace(
                reason="split, to learn"
            )
        return Colocated(everywhere, "whole, as there is no cost model yet")
    if _is_slower_than_prefill(decoders[0], context.now):
        return Colocated(everywhere, "whole, as transfers are slower than prefill")

    best: Colocated | Disaggregated = Colocated(decoders, "whole, as its prefill is short")
    lowest = colocated.cost
    if not roomy:
        best = Colocated(decoders, "whole, as it cannot be handed over")
    elif is_in_transit and not decoders[0].inbound.cost.tokens:
        best = Colocated(decoders, "whole, while another request measures the link")
    elif colocated.forecast.prefill_s > request.tpot_budget_s:  # a shorter one harms nobody
        disaggregated = _disaggregated(request, prefillers, roomy, context)
        disaggregated_cost = _disaggregated_cost(disaggregated, context)
        costs = f"(cost {colocated.cost:.3f} whole, {disaggregated_cost:.3f} split)"
        best, lowest = Colocated(decoders, f"whole {costs}"), min(lowest, disaggregated_cost)
        if disaggregated_cost < colocated.cost:
            best = disaggregated._replace(reason=f"split {costs}")
    if lowest < _LENDING_PRICE:
        return best
    # Where splitting does not pay, the prefill pool would sit idle beside a decode pool in trouble.
    lent = _best(request, prefillers, context)
    if lent and lent.cost + _LENDING_PRICE < lowest:
        return Colocated(everywhere, "whole, with the prefill pool lent")
    return best


def _pools(backends: Sequence[Backend], now: float) -> tuple[list[Backend], list[Backend]]:
    """The prefill and the decode pool. A backend of both roles fills a missing one, or decodes."""
    roles = {backend.role for backend in backends}
    prefill_role = "both" if "decode" in roles and "prefill" not in roles else "prefill"
    prefillers = [b for b in backends if b.role == prefill_role and b.ejected_until <= now]
    decoders = [b for b in backends if b.role != prefill_role]
    return prefillers, decoders


def _is_slower_than_prefill(decoder: Backend, now: float) -> bool:
    costs = decoder.batch.model.costs
    return costs is not None and decoder.inbound.cost.token_s(now) > (
        costs.token_s + costs.attention_pair_s * _TYPICAL_SPLIT_TOKENS / 2
    )


def _has_room(backend: Backend, request: Request, context: Context) -> bool:
    """Whether it could take the request over. An idle backend can, however long the prompt."""
    backlog_s = backend.inbound.tokens * backend.inbound.cost.token_s(context.now)
    return not (backend.capacity(request, context.now).excess or backlog_s > _MAX_LINK_BACKLOG_S)


def _disaggregated(
    request: Request, prefillers: list[Backend], decoders: list[Backend], context: Context
) -> Disaggregated:
    """The two stages. The prefill gets what the hand-over leaves of the TTFT target."""
    decode = replace(request, stage="decode")
    forecasts = [each.forecast(decode, context.now) for each in decoders]
    handover_ms = 1000 * min([each.ttft_s for each in forecasts if each], default=0)
    targets = decode.targets
    if targets.ttft_ms:
        targets = targets._replace(ttft_ms=max(targets.ttft_ms - handover_ms, 1))
    # Its reply comes with its only token, so it is watched as a stream would be.
    prefill = replace(
        decode, stage="prefill", streamed=True, max_tokens=1, expected_output_tokens=1
    )
    return Disaggregated(replace(prefill, targets=targets), prefillers, decode, decoders)


class _Prospect(NamedTuple):
    cost: float
    """The expected missed targets, its own and others'."""
    forecast: Forecast


def _disaggregated_cost(disaggregated: Disaggregated, context: Context) -> float:
    prefill = _best(disaggregated.prefill, disaggregated.prefillers, context)
    decode = _best(disaggregated.decode, disaggregated.decoders, context)
    return prefill.cost + decode.cost if prefill and decode else math.inf


def _best(request: Request, backends: Sequence[Backend], context: Context) -> _Prospect | None:
    prospects = [
        _prospect(request, backend, forecast, context)
        for backend in shortlist(request, backends)
        if (forecast := backend.forecast(request, context.now))
    ]
    return min(prospects, key=lambda each: each.cost, default=None)


def _prospect(
    request: Request, backend: Backend, forecast: Forecast, context: Context
) -> _Prospect:
    """A backend's cost with the request's own lateness, which a transfer trades for less harm."""
    tpot_budget_s = request.tpot_budget_s
    misses = backend.interference(request, forecast, context.now).total
    if request.stage != "decode" and (allowed_ms := request.targets.ttft_ms):
        ttft_ms = (context.now - request.arrived_at + forecast.ttft_s) * 1000
        misses += min(1, ttft_ms / allowed_ms) ** 4
    if request.stage != "prefill":
        risk = tpot_risk(forecast.step_s, tpot_budget_s)
        misses += risk * (1 + _CROWDING_PRICE * forecast.prefill_s / tpot_budget_s)
    return _Prospect(misses, forecast)
