"""The step-time model, which the router, `calibrate`, the simulator and replays all use.

A step takes a fixed time, a time for each sequence and each prompt token, the time of attention,
and whatever a rising curve over the step's tokens adds. The curve lets the model bend: a dense
model is flat until it runs out of compute, and a mixture of experts is steep until all are in use.

The time is linear in every cost, so a least-squares fit to `Work.amounts` learns it.
"""

import math
from bisect import bisect_right
from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple

from msgspec import Struct


class Work(NamedTuple):
    """What an engine did in a stretch of time. It may be a mean, so no count need be whole."""

    requests: float = 0
    steps: float = 0
    num_decoding: float = 0
    """The sequences in decode in each step."""
    context_tokens: float = 0
    """The tokens that those read in each step."""
    prefill_steps: float = 0
    """How many of the steps also computed prompts."""
    prefill_tokens: float = 0
    attention_pairs: float = 0
    attachment_tokens: float = 0
    """The prefill tokens that also went through an encoder."""

    def amounts(self, knots: Sequence[int]) -> list[float]:
        """How much it had of each cost: those of `Costs` in order, then each rise of the curve."""
        steps, mixed, size = self.steps, self.prefill_steps, self.num_decoding
        mixed_size = size + self.prefill_tokens / mixed if mixed else size
        rises = zip(_climbed(knots, size), _climbed(knots, mixed_size), strict=True)
        return [
            self.requests,
            steps,
            steps * size,
            steps * self.context_tokens,
            mixed * self.context_tokens,
            self.prefill_tokens,
            self.attention_pairs,
            self.attachment_tokens,
            *[(steps - mixed) * alone + mixed * beside for alone, beside in rises],
        ]


NUM_LINEAR_COSTS = 8


class Costs(Struct, frozen=True, dict=True):
    """The seconds that an engine takes for each kind of work."""

    request_s: float
    step_s: float
    answer_s: float
    context_token_s: float
    mixed_context_token_s: float
    """What a token of context costs on top, in a step that also computes a prompt."""
    prefill_token_s: float
    attention_pair_s: float
    attachment_token_s: float
    step_budget: float
    """The most tokens in one step."""
    knots: tuple[int, ...] = (1,)
    curve_s: tuple[float, ...] = (0.0,)
    """The time that is added to a step of as many tokens as each knot. It starts at 0 for 1."""

    @classmethod
    def fitted(cls, weights: Sequence[float], knots: Sequence[int], step_budget: float) -> "Costs":
        """The costs from the weights of a fit to `Work.amounts`."""
        request, step, answer, context, mixed, token, pair, attachment, *rises = weights
        linear = request, step, answer, context, mixed, token, pair, attachment
        return cls(*linear, step_budget, tuple(knots), tuple(accumulate(rises, initial=0.0)))

    @cached_property
    def token_s(self) -> float:
        """The time of a prompt token in a full step, with its part of the curve."""
        return self.prefill_token_s + self.on_curve_s(self.step_budget) / self.step_budget

    def on_curve_s(self, num_tokens: float) -> float:
        """The curve is straight between knots, and goes on past the last at the same slope."""
        knots, times_s = self.knots, self.curve_s
        if num_tokens <= 1 or not times_s[-1]:
            return 0.0
        end = bisect_right(knots, num_tokens, hi=len(knots) - 1)
        share = (num_tokens - knots[end - 1]) / (knots[end] - knots[end - 1])
        return times_s[end - 1] + share * (times_s[end] - times_s[end - 1])

    def decode_s(self, num_decoding: float, context_tokens: float) -> float:
        """The time of a step with no prompt in it."""
        batch_s = num_decoding * self.answer_s + context_tokens * self.context_token_s
        return self.step_s + batch_s + self.on_curve_s(num_decoding)

    def added_s(
        self, num_tokens: float, pairs: float, num_decoding: float, context_tokens: float
    ) -> float:
        """The time that so many prompt tokens add to one step."""
        bend_s = self.on_curve_s(num_decoding + num_tokens) - self.on_curve_s(num_decoding)
        attention_s = pairs * self.attention_pair_s + context_tokens * self.mixed_context_token_s
        return num_tokens * self.prefill_token_s + bend_s + attention_s

    def prefill_steps(self, num_tokens: float) -> int:
        return max(1, math.ceil(num_tokens / self.step_budget))

    def prefill_s(
        self, num_tokens: int, prompt_tokens: int, num_decoding: float = 0, context: float = 0
    ) -> float:
        """The time that the last `num_tokens` of a prompt add to the steps that compute them."""
        steps, pairs = self.prefill_steps(num_tokens), attention_pairs(num_tokens, prompt_tokens)
        return steps * self.added_s(num_tokens / steps, pairs / steps, num_decoding, context)


def attention_pairs(prefill_tokens: float, prompt_tokens: float) -> float:
    return prefill_tokens * (prompt_tokens - prefill_tokens / 2)


def _climbed(knots: Sequence[int], num_tokens: float) -> list[float]:
    """The share of each rise of the curve that lies below that many tokens."""
    shares = [max(0.0, (num_tokens - start) / (end - start)) for start, end in pairwise(knots)]
    return [min(1.0, share) for share in shares[:-1]] + shares[-1:]
