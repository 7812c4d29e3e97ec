"""Predicts how much more cache the answers on one backend will take before enough of them end.

Answers are taken to end at a constant rate for each token. That rate comes from all the tokens
made, and not from the lengths of finished answers, because the first to finish are the shortest.
"""

import math

# Until answers have ended, they are taken to be long. The guess counts as this many answers.
_GUESSED_TOKENS, _GUESS_WEIGHT = 1200, 4
_KEPT_PER_END = 0.99


class AnswerGrowth:
    def __init__(self) -> None:
        self._tokens = float(_GUESSED_TOKENS * _GUESS_WEIGHT)
        self._num_ended = float(_GUESS_WEIGHT)
        self._longest_tokens = float(_GUESSED_TOKENS)

    def note_made(self, num_tokens: float) -> None:
        self._tokens += num_tokens

    def note_end(self, num_answers: int, tokens_each: float) -> None:
        self._tokens *= _KEPT_PER_END
        self._num_ended = self._num_ended * _KEPT_PER_END + num_answers
        self._longest_tokens = max(self._longest_tokens, tokens_each)

    def tokens_to_come(self, num_answers: int, made_tokens: float) -> float:
        """How far the answers' total length will rise before it starts to fall."""
        # While none has ended, the rate is unknown and not zero.
        mean_tokens = min(self._tokens / self._num_ended, self._longest_tokens)
        if made_tokens >= (whole_tokens := num_answers * mean_tokens):
            return 0.0
        return whole_tokens * math.exp(made_tokens / whole_tokens - 1) - made_tokens
