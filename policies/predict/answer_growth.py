"""Predicts how much more cache the answers on one backend will take before enough of them end.

Answers are taken to end at a constant rate for each token. That rate comes from all the tokens
made, and not from the lengths of finished answers, because the first to finish are the shortest.
"""

import math

from policies.predict.busy_share import BusyShare

# Until answers have ended, they are taken to be long. The guess counts as this many answers.
_GUESSED_TOKENS, _GUESS_WEIGHT = 1200, 4
_KEPT_PER_END = 0.99
# Idle cache costs more than a pre-emption now and then, so not all of the growth is reserved.
_RESERVED_SHARE = 0.5
_NEW_S = 3.0


class AnswerGrowth:
    def __init__(self) -> None:
        self._tokens = float(_GUESSED_TOKENS * _GUESS_WEIGHT)
        self._num_ended = float(_GUESS_WEIGHT)
        self._longest_tokens = float(_GUESSED_TOKENS)
        self._starts_per_s = BusyShare()

    def note_start(self, num_answers: int, now: float) -> None:
        self._starts_per_s.add(num_answers, now, _NEW_S)

    def note_made(self, num_tokens: float) -> None:
        self._tokens += num_tokens

    def note_end(self, num_answers: int, tokens_each: float) -> None:
        self._tokens *= _KEPT_PER_END
        self._num_ended = self._num_ended * _KEPT_PER_END + num_answers
        self._longest_tokens = max(self._longest_tokens, tokens_each)

    @property
    def mean_tokens(self) -> float:
        # While none has ended, the rate is unknown and not zero.
        return min(self._tokens / self._num_ended, self._longest_tokens)

    def tokens_to_come(
        self, num_answers: int, made_tokens: float, extra_tokens: float, now: float
    ) -> float:
        """The cache to keep free for that many answers, which have made that many tokens.

        Together they are known to be longer than the mean by `extra_tokens`.
        """
        mean_tokens = self.mean_tokens
        # Old answers hide the growth of new ones in the total, so new ones count on their own too.
        num_new = min(num_answers, self._starts_per_s.at(now) * _NEW_S)
        reserve = _rise(num_new * mean_tokens, 0)
        return reserve + _RESERVED_SHARE * _rise(
            num_answers * mean_tokens + extra_tokens, made_tokens
        )


def _rise(whole_tokens: float, made_tokens: float) -> float:
    """How far the total length of running answers rises before it starts to fall."""
    if made_tokens >= whole_tokens:
        return 0.0
    return whole_tokens * math.exp(made_tokens / whole_tokens - 1) - made_tokens
