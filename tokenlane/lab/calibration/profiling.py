"""Turns a server's measurements into a profile, and leaves out what they do not support."""

import math
from bisect import bisect_left
from collections.abc import Iterator
from decimal import Decimal
from statistics import fmean, median
from typing import Any, NamedTuple

import msgspec

from backends.simulated.learnt_profile import cost_keys
from backends.simulated.profile import Profile
from policies.predict.step_time import NUM_LINEAR_COSTS, Costs, Work, attention_pairs
from tokenlane.lab.calibration.measuring import SHORT_PROMPT_TOKENS, Interruption, Measurements
from tokenlane.lab.fitting import CostFit, Timing
from tokenlane.lab.jobs import LabError

_KNOTS = [2**power for power in range(11)]
# Of `Work.amounts`: the rises of the curve, and then the costs of sequences and of attention.
_OPTIONAL_COSTS = *range(NUM_LINEAR_COSTS, NUM_LINEAR_COSTS + len(_KNOTS)), 2, 3, 4, 6
_NO_BUDGET = 1e9
_MIN_POINTS = 3
_MIN_BLOCK_TOKENS = 16
# Operators choose powers of two, so a budget this near to one is taken to be it.
_ROUND_WITHIN = 0.08
_TOO_SMALL = "too small to tell from the noise"


class Estimate(NamedTuple):
    """The value of one key of the profile, and its comment in the file."""

    value: Any
    note: str = ""


class Calibration(NamedTuple):
    """A measured profile, and how well it predicts the measurements."""

    estimates: dict[str, Estimate]
    """The estimates, by the profile's keys."""
    errors: list[tuple[Work, float]]
    """Each measured point, and its relative error in a fit to all the others."""

    @property
    def profile(self) -> Profile:
        return msgspec.convert({key: each.value for key, each in self.estimates.items()}, Profile)

    @property
    def accuracy(self) -> list[str]:
        """Sentences on the sizes measured, and how well a fit to the rest predicts each point."""
        steps = [(work, error) for work, error in self.errors if work.num_decoding]
        prompts = [(work, error) for work, error in self.errors if not work.num_decoding]
        size = max(work.num_decoding for work, _ in steps)
        context = max(work.context_tokens for work, _ in steps)
        longest = max(work.prefill_tokens for work, _ in prompts)
        parts = {
            f"Decode steps, up to {size:g} answers or {context:,.0f} tokens of context": steps,
            f"Prompts, up to {longest:,.0f} tokens": prompts,
        }
        lines = []
        for what, points in parts.items():
            errors = [error for _, error in points]
            lines.append(
                f"{what}: of {len(errors)} points, each held out in turn, the median is off by"
                f" {median(errors):.1%} and the worst by {max(errors):.1%}."
            )
        return [*lines, "Anything larger is extrapolated."]

    def yaml(self, heading: str) -> str:
        lines = [f"# {line}" for line in (*heading.splitlines(), *self.accuracy)] + [""]
        for key, (value, note) in self.estimates.items():
            setting = f"{key}: {_written(value)}"
            lines.append(f"{setting:<28}  # {note}" if note else setting)
        return "\n".join(lines) + "\n"


def _written(value: Any) -> str:
    """YAML reads a number with an exponent but no point as text, so this writes none."""
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_written, value))}]"
    return format(Decimal(str(value)), "f")


def calibration_of(found: Measurements) -> Calibration:
    steps = list(_timed_steps(found))
    if len(steps) < _MIN_POINTS:
        raise LabError(
            "too few answers could be timed; the server must stream them token by token and honour"
            " ignore_eos, and a slow one needs a larger --budget-s"
        )
    budget = Estimate(_NO_BUDGET)
    for _ in range(3):  # the budget sets a prompt's steps, and their costs give the budget
        points = [*steps, *_timed_prompts(found, budget.value)]
        if len(points) < len(steps) + _MIN_POINTS:
            raise LabError(
                "too few prompts could be timed; raise --budget-s or --max-prompt-tokens"
            )
        # The last rise must be one that was measured, as larger steps go on at its slope.
        largest = min(budget.value, max(work.prefill_tokens for work, _ in points))
        knots = [knot for knot in _KNOTS if knot <= max(2, largest)]
        timings = [Timing(work.amounts(knots), time_s) for work, time_s in points]
        fit = CostFit(timings).without_needless(_OPTIONAL_COSTS)
        costs = Costs.fitted(fit.costs, knots, budget.value)
        budget = _token_budget(found, costs)
    keys = cost_keys(costs)
    curve = keys.pop("curve_ms")
    estimates = {key: Estimate(cost, "" if cost else _TOO_SMALL) for key, cost in keys.items()}
    estimates["curve_ms"] = Estimate(curve) if costs.curve_s[-1] else Estimate([], "no bend")
    estimates["token_budget"] = budget
    errors = zip((work for work, _ in points), fit.held_out_errors(), strict=True)
    return Calibration(estimates | _sizes(found), list(errors))


def _timed_steps(found: Measurements) -> Iterator[tuple[Work, float]]:
    for (size, _), batches in found.batches.items():
        context_tokens = fmean(each.context_tokens for each in batches)
        yield Work(0, 1, size, context_tokens), median(each.step_s for each in batches)
    for each in found.mixed:
        tokens = each.mixed_share * SHORT_PROMPT_TOKENS
        yield Work(0, 1, each.size, each.context_tokens, each.mixed_share, tokens), each.step_s


def _timed_prompts(found: Measurements, token_budget: float) -> Iterator[tuple[Work, float]]:
    for records in found.prompts.values():
        if ttfts_ms := [record.ttft_ms for record in records if record.ttft_ms]:
            size = median(map(found.own_tokens, records))
            steps, pairs = math.ceil(size / token_budget), attention_pairs(size, size)
            yield Work(1, steps, 0, 0, steps, size, pairs), median(ttfts_ms) / 1000


def _token_budget(found: Measurements, costs: Costs) -> Estimate:
    budgets = [_chunk_tokens(each, costs) for each in found.interruptions]
    if not budgets:
        return _unknown("token_budget", "no answer ran beside a prompt")
    if math.isinf(budget := median(budgets)):
        longest = max(each.prompt_tokens for each in found.interruptions)
        return _unknown("token_budget", f"at least {longest}", longest)
    power = 2 ** round(math.log2(budget))
    return Estimate(power if abs(budget / power - 1) < _ROUND_WITHIN else round(budget))


def _chunk_tokens(interruption: Interruption, costs: Costs) -> float:
    """Estimates the token budget from one interruption.

    It goes by the number of slow steps, and the share of the prompt's time that the last one took.
    """

    def cost_s(size: int) -> float:
        return costs.prefill_s(size, size)

    num_tokens, step_s = interruption.prompt_tokens, costs.decode_s(1, 0)
    extras_s = [gap_s - step_s for gap_s in interruption.gaps_s]
    slow_s = cost_s(num_tokens // max(1, len(extras_s))) / 2
    while extras_s and extras_s[0] < slow_s:  # steps from before the prompt reached the engine
        del extras_s[0]
    if (num_full := len(extras_s) - 1) < 1 or sum(extras_s) <= 0:
        return math.inf
    full_s = cost_s(num_tokens) * (1 - extras_s[-1] / sum(extras_s))
    in_full_steps = bisect_left(range(num_tokens), full_s, key=cost_s)
    return 1 + max(in_full_steps / num_full, num_tokens / (num_full + 1))  # 1 is the answer's


def _sizes(found: Measurements) -> dict[str, Estimate]:
    peak, least = found.peak_running, found.least_cache_tokens
    cache_origin = "from its metrics" if found.is_cache_reported else "found by filling it"
    slots, cache = Estimate(peak), Estimate(found.cache_tokens or 0, cache_origin)
    if not found.is_peak_a_limit:
        slots = _unknown("max_running", f"at least {peak}", peak)
    if not found.cache_tokens:
        seen = f"at least {least}" if least else "no metrics, and no prompt was found cached"
        cache = _unknown("cache_tokens", seen, least)
    block = Estimate(max(found.block_tokens or 0, _MIN_BLOCK_TOKENS))
    if not found.block_tokens:
        block = Estimate(_MIN_BLOCK_TOKENS, "not measured: usage did not show it")
    return {"max_running": slots, "cache_tokens": cache, "block_tokens": block}


def _unknown(key: str, seen: str, least: int = 0) -> Estimate:
    """The estimate of a limit that was never reached: the default, or the most that was seen."""
    return Estimate(max(getattr(Profile(), key), least), f"not measured: {seen}")
