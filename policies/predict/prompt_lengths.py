"""Estimates a prompt's tokens from its bytes, with a ratio learnt for each model."""

from dataclasses import dataclass

from cachetools import LRUCache

from policies.api.request import Prompt

_DEFAULT_TOKENS_PER_BYTE = 0.25
# In anything shorter, the chat template's own tokens swamp the ratio.
_MIN_SAMPLE_BYTES = 400
_DECAY = 0.95
_MAX_SAMPLE_INTERVAL_S = 10.0


@dataclass(slots=True)
class _Ratio:
    """Tokens for each byte, kept as decayed sums so that a long sample weighs more."""

    tokens: float = 0.0
    text_bytes: float = 0.0
    sample_interval_s: float = 0.05
    next_sample_at: float = 0.0


class PromptLengths:
    def __init__(self) -> None:
        self._ratios: LRUCache[str | None, _Ratio] = LRUCache(4096)

    def estimate(self, model: str | None, prompt: Prompt) -> int:
        ratio = self._ratios.get(model)
        if ratio and ratio.text_bytes:
            tokens_per_byte = ratio.tokens / ratio.text_bytes
        else:
            tokens_per_byte = _DEFAULT_TOKENS_PER_BYTE
        return max(1, round(prompt.text_bytes * tokens_per_byte) + prompt.other_tokens)

    def learn(self, model: str | None, text_bytes: int, tokens: int) -> None:
        if text_bytes >= _MIN_SAMPLE_BYTES and tokens > 0:
            ratio = self._ratio(model)
            ratio.tokens = ratio.tokens * _DECAY + tokens
            ratio.text_bytes = ratio.text_bytes * _DECAY + text_bytes

    def samples(self) -> list[tuple[str | None, int, int]]:
        """One sample for each model, which would teach another process the same ratio."""
        ratios = list(self._ratios.items())
        return [(model, round(each.text_bytes), round(each.tokens)) for model, each in ratios]

    def claim_sample(self, model: str | None, text_bytes: int, now: float) -> bool:
        """Whether to have this text tokenised: often while a model is new, then rarely."""
        if text_bytes < _MIN_SAMPLE_BYTES:
            return False
        ratio = self._ratio(model)
        if now < ratio.next_sample_at:
            return False
        ratio.sample_interval_s = min(2 * ratio.sample_interval_s, _MAX_SAMPLE_INTERVAL_S)
        ratio.next_sample_at = now + ratio.sample_interval_s
        return True

    def _ratio(self, model: str | None) -> _Ratio:
        return self._ratios.setdefault(model, _Ratio())
