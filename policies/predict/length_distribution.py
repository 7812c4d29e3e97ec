"""The output-length distribution of one class, as the share of answers that reach each length."""

import math
from itertools import accumulate
from operator import add

MAX_TOKENS = 4096
_RENEW_EVERY = 128
_KEPT_AT_RENEWAL = 0.9
# Worth this many answers, it keeps every length possible.
_PRIOR_WEIGHT = 16
_PRIOR_MEAN_TOKENS = 300
_PRIOR = [_PRIOR_WEIGHT * math.exp(-n / _PRIOR_MEAN_TOKENS) for n in range(MAX_TOKENS + 1)]


class LengthDistribution:
    def __init__(self) -> None:
        self.counts = [0.0] * (MAX_TOKENS + 1)
        self._num_answers = self._longest = 0
        self.at_least = _PRIOR
        """By length, a weight of the answers that reach it. Only ratios of these mean anything."""

    def learn(self, output_tokens: int) -> None:
        length = min(output_tokens, MAX_TOKENS)
        self.counts[length] += 1
        self._longest = max(self._longest, length)
        self._num_answers += 1
        if self._num_answers % _RENEW_EVERY == 0:
            self._renew()
            seen = slice(self._longest + 1)
            self.counts[seen] = [count * _KEPT_AT_RENEWAL for count in self.counts[seen]]

    def restore(self, counts: list[float]) -> None:
        self.counts, self._longest = counts, MAX_TOKENS
        self._renew()

    def _renew(self) -> None:
        tails = list(accumulate(reversed(self.counts[: self._longest + 1])))
        self.at_least = [*map(add, reversed(tails), _PRIOR), *_PRIOR[len(tails) :]]
