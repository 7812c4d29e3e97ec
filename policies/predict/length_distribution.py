"""The output-length distribution of one class, as the share of answers that reach each length."""

import math
from itertools import accumulate, repeat
from operator import add, mul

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
        self._num_answers = 0
        self.at_least = _PRIOR
        """By length, a weight of the answers that reach it. Only ratios of these mean anything."""

    def learn(self, output_tokens: int) -> None:
        self.counts[min(output_tokens, MAX_TOKENS)] += 1
        self._num_answers += 1
        if self._num_answers % _RENEW_EVERY == 0:
            self.renew()
            self.counts = list(map(mul, self.counts, repeat(_KEPT_AT_RENEWAL)))

    def renew(self) -> None:
        tails = reversed(list(accumulate(reversed(self.counts))))
        self.at_least = list(map(add, tails, _PRIOR))
