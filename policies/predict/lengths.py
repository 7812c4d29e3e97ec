"""Estimates the tokens of a prompt from its size, and of an answer from similar ones."""

from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass
from statistics import median_high

from cachetools import LRUCache

from policies.api.prompt import NOMINAL_ATTACHMENT_TOKENS, Size
from policies.api.request import Request

_DEFAULT_TOKENS_PER_BYTE = 0.25
# In anything shorter, the chat template's own tokens swamp the ratio.
_MIN_SAMPLE_BYTES = 400
_DECAY = 0.95
_MAX_SAMPLE_INTERVAL_S = 10.0
_DEFAULT_TOKENS = 256
_ATTACHMENT_MEMORY = 8
_FEW_ATTACHMENTS = 3
_SHORT_SIZE = 5  # under 2,048 tokens
_MIN_SAMPLES = 3
_MAX_SAMPLES = 31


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
        self._attachments: LRUCache[Hashable, tuple[float, int]] = LRUCache(4096)
        """The mean tokens of a group of attachments, and its number of samples."""

    def estimate(self, model: str | None, size: Size) -> int:
        """The tokens of all but its attachments."""
        ratio = self._ratios.get(model)
        if ratio and ratio.text_bytes:
            tokens_per_byte = ratio.tokens / ratio.text_bytes
        else:
            tokens_per_byte = _DEFAULT_TOKENS_PER_BYTE
        return max(1, round(size.text_bytes * tokens_per_byte) + size.num_token_ids)

    def estimate_attachments(self, model: str | None, size: Size) -> int:
        return round(sum(count * each for _, count, each in self._priced(model, size)))

    def learn_usage(self, model: str | None, size: Size, prompt_tokens: int) -> None:
        """Learns from a backend's count. What the rest does not explain is the attachments'."""
        if size.is_plain_text:
            self.learn(model, size.text_bytes, prompt_tokens)
        priced, left_tokens = self._priced(model, size), prompt_tokens - self.estimate(model, size)
        expected_tokens = sum(count * each for _, count, each in priced)
        for groups, _, each in priced:
            tokens = max(1.0, each * left_tokens / expected_tokens)
            for group in groups:
                mean, num_samples = self._attachments.get(group, (0.0, 0))
                num_samples = min(num_samples + 1, _ATTACHMENT_MEMORY)
                self._attachments[group] = mean + (tokens - mean) / num_samples, num_samples

    def _priced(self, model: str | None, size: Size) -> list[tuple[list[Hashable], int, float]]:
        """For each kind of attachment: its groups, narrowest first, its count, and its tokens.

        A link tells nothing of its size, but a stack of pages differs from a photo or two.
        """
        priced = []
        for kind, count in size.attachments:
            is_stack = count > _FEW_ATTACHMENTS
            groups: list[Hashable] = [(model, kind, is_stack), (model, kind), (model, kind.medium)]
            known = next(filter(None, map(self._attachments.get, groups)), None)
            priced.append((groups, count, known[0] if known else NOMINAL_ATTACHMENT_TOKENS))
        return priced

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


class OutputLengths:
    """Expects an answer to be as long as the recent answers to similar requests."""

    def __init__(self, max_groups: int = 20_000) -> None:
        self._recent: LRUCache[Hashable, deque[int]] = LRUCache(max_groups)

    def expect(self, request: Request) -> int:
        """The number of tokens expected in each choice."""
        typical = self._typical(_groups(request))
        return typical if request.max_tokens is None else min(typical, request.max_tokens)

    def learn(self, request: Request, output_tokens: int) -> None:
        # An answer that max_tokens cut short tells only that it would have been longer.
        was_cut = request.max_tokens is not None and output_tokens >= request.max_tokens
        groups = _groups(request)
        if not (was_cut and output_tokens < self._typical(groups)):
            for group in groups:
                self._recent.setdefault(group, deque(maxlen=_MAX_SAMPLES)).append(output_tokens)

    def _typical(self, groups: list[Hashable]) -> int:
        for group in groups:
            if len(lengths := self._recent.get(group, ())) >= _MIN_SAMPLES:
                return median_high(lengths)
        return _DEFAULT_TOKENS


def _groups(request: Request) -> list[Hashable]:
    """The groups of similar requests, narrowest first. Size tells tasks of one prompt apart."""
    model, route, prompt = request.model, request.route, request.prompt
    size = (prompt.text_bytes // 4 + prompt.num_token_ids).bit_length() // 2  # steps of 4 times
    kind = "long prompt" if size > _SHORT_SIZE else "short prompt"
    return [(model, route, *more) for more in [(prompt.system_hash, size), (size,), (kind,), ()]]
