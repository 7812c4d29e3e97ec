"""Turns a server's measurements into a profile, and leaves out what they do not support."""

import math
from bisect import bisect_left
from statistics import fmean, median
from typing import NamedTuple

import msgspec

from backends.simulated.profile import Profile
from tokenlane.lab.calibration.measuring import Interruption, Measurements
from tokenlane.lab.fitting import CostFit, Timing
from tokenlane.lab.jobs import LabError

_MAX_RELATIVE_ERROR = 0.5
_MIN_POINTS = 3
_MIN_BLOCK_TOKENS = 16
# Operators choose powers of two, so a budget this near to one is taken to be it.
_ROUND_WITHIN = 0.08
_TOO_SMALL = "too small to tell from the noise"


class Estimate(NamedTuple):
    """The value of one key of the profile, and its comment in the file."""

    value: float
    note: str = ""


class Calibration(NamedTuple):
    """A measured profile, and the fits behind it."""

    estimates: dict[str, Estimate]
    """The estimates, by the profile's keys."""
    decode: CostFit
    prefill: CostFit

    @property
    def profile(self) -> Profile:
        return msgspec.convert({key: each.value for key, each in self.estimates.items()}, Profile)

    @property
    def accuracy(self) -> list[str]:
        """Sentences on the sizes measured, and how well a fit to the rest predicts each point."""
        _, _, batch, context = map(
            max, zip(*(each.work for each in self.decode.samples), strict=True)
        )
        longest = max(each.work[1] for each in self.prefill.samples)
        fits = {
            f"Decode steps, up to {batch:g} answers with {context:,.0f} tokens in all": self.decode,
            f"Prompts, up to {longest:,.0f} tokens": self.prefill,
        }
        lines = []
        for what, fit in fits.items():
            errors = fit.held_out_errors()
            lines.append(
                f"{what}: of {len(errors)} points, each held out in turn, the median is off by"
                f" {median(errors):.1%} and the worst by {max(errors):.1%}."
            )
        return [*lines, "Anything larger is extrapolated."]

    def yaml(self, heading: str) -> str:
        lines = [f"# {line}" for line in (*heading.splitlines(), *self.accuracy)] + [""]
        for key, (value, note) in self.estimates.items():
            number = f"{value:.6f}".rstrip("0").rstrip(".")
            lines.append(f"{f'{key}: {number}':<28}{note and f'# {note}'}".rstrip())
        return "\n".join(lines) + "\n"


def calibration_of(found: Measurements) -> Calibration:
    decode = _fit_decode(found)
    prefill = _fit_prefill(found, decode, math.inf)
    for _ in range(2):  # the budget sets a prompt's steps, and their costs give the budget
        budget = _token_budget(found, decode, prefill)
        prefill = _fit_prefill(found, decode, budget.value)
    step_s, batch_s, answer_s, context_token_s = decode.costs
    request_s, token_s, pair_s = prefill.costs
    costs = {
        "request_ms": request_s * 1e3,
        "step_ms": max(step_s * 1e3, 1e-3),
        "prefill_token_us": token_s * 1e6,
        "attention_pair_ns": pair_s * 1e9,
        "batch_ms": batch_s * 1e3,
        "answer_us": answer_s * 1e6,
        "context_token_ns": context_token_s * 1e9,
    }
    estimates = {
        key: Estimate(float(f"{cost:.4g}")) if cost else Estimate(0, _TOO_SMALL)
        for key, cost in costs.items()
    }
    estimates["token_budget"] = budget
    return Calibration(estimates | _sizes(found), decode, prefill)


def _fit_decode(found: Measurements) -> CostFit:
    samples = [
        Timing(
            (1, size > 1, size, fmean(each.context_tokens for each in batches)),
            median(each.step_s for each in batches),
        )
        for (size, _), batches in found.batches.items()
    ]
    if len(samples) < _MIN_POINTS:
        raise LabError(
            "too few answers could be timed; the server must stream them token by token and honour"
            " ignore_eos, and a slow one needs a larger --budget-s"
        )
    return CostFit(samples).without_uncertain((1, 2, 3), _MAX_RELATIVE_ERROR)


def _fit_prefill(found: Measurements, decode: CostFit, token_budget: float) -> CostFit:
    samples = []
    for records in found.prompts.values():
        if ttfts_ms := [record.ttft_ms for record in records if record.ttft_ms]:
            size = median(map(found.own_tokens, records))
            steps_s = math.ceil(size / token_budget) * decode.costs[0]
            samples.append(Timing((1, size, size**2 / 2), median(ttfts_ms) / 1000, steps_s))
    if len(samples) < _MIN_POINTS:
        raise LabError("too few prompts could be timed; raise --budget-s or --max-prompt-tokens")
    return CostFit(samples).without_uncertain((2,), _MAX_RELATIVE_ERROR)


def _token_budget(found: Measurements, decode: CostFit, prefill: CostFit) -> Estimate:
    budgets = [_chunk_tokens(each, decode, prefill) for each in found.interruptions]
    if not budgets:
        return _unknown("token_budget", "no answer ran beside a prompt")
    if math.isinf(budget := median(budgets)):
        longest = max(each.prompt_tokens for each in found.interruptions)
        return _unknown("token_budget", f"at least {longest}", longest)
    power = 2 ** round(math.log2(budget))
    return Estimate(power if abs(budget / power - 1) < _ROUND_WITHIN else round(budget))


def _chunk_tokens(interruption: Interruption, decode: CostFit, prefill: CostFit) -> float:
    """Estimates the token budget from one interruption.

    It goes by the number of slow steps, and the share of the prompt's time that the last one took.
    """

    def cost_s(size: float) -> float:
        return prefill.predict_s((0, size, size**2 / 2))

    num_tokens, step_s = interruption.prompt_tokens, decode.predict_s((1, 1, 1, 0))
    extras_s = [gap_s - step_s for gap_s in interruption.gaps_s]
    slow_s = cost_s(num_tokens / max(1, len(extras_s))) / 2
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
