"""Constrained decoding with llguidance."""

import re
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from backends.engine.sequence import Grammar

# llguidance's other limits keep their defaults, which bound the work of each mask.
_LIMITS = LLParserLimits(max_grammar_size=20_000, verbose_errors=False)
# The time to compile a `multipleOf` grows with the number, and no limit of llguidance covers it.
_LONG_MULTIPLE = re.compile(r'"multipleOf": [0.]*(?:(?:\d\.?){6}|[\d.]+e\+)')
_MAX_COMPILE_S = 5
_COMPILE_THREADS = 2
_MASK_THREADS = 4


class Grammars:
    """Compiles grammars for one vocabulary."""

    def __init__(self, tokenizer: Any, vocab_size: int, end_tokens: frozenset[int]) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._end_tokens = sorted(end_tokens)
        self._vocabulary: LLTokenizer | None = None
        self._lock = threading.Lock()
        self._threads = ThreadPoolExecutor(_MASK_THREADS, thread_name_prefix="mask")
        self._compiling = ThreadPoolExecutor(_COMPILE_THREADS, thread_name_prefix="grammar")

    def vocabulary(self) -> LLTokenizer:
        """The vocabulary for llguidance. It is built on first use, which takes up to a second."""
        with self._lock:
            if self._vocabulary is None:
                self._vocabulary = LLTokenizer(
                    self._tokenizer.backend_tokenizer.to_str(), self._vocab_size, self._end_tokens
                )
            return self._vocabulary

    def compile(self, lark: str) -> Callable[[], Grammar]:
        if _LONG_MULTIPLE.search(lark):
            raise ValueError("a `multipleOf` has more than five digits")
        compiling = self._compiling.submit(_compile, self.vocabulary(), lark)
        try:
            matcher = compiling.result(_MAX_COMPILE_S)
        except TimeoutError:
            compiling.cancel()
            raise ValueError(f"it did not compile within {_MAX_COMPILE_S} s") from None
        return lambda: _Matcher(matcher, self._threads)


def _compile(vocabulary: LLTokenizer, lark: str) -> LLMatcher:
    matcher = LLMatcher(vocabulary, lark, log_level=0, limits=_LIMITS)
    matcher.compute_bitmask()  # some faults show only now
    if matcher.is_error():
        raise ValueError(_reason(matcher))
    return matcher


class _Matcher:
    """A `Grammar` that computes each mask on another thread, while the model runs."""

    def __init__(self, matcher: LLMatcher, threads: ThreadPoolExecutor) -> None:
        self._matcher = matcher  # shared with the request's other choices until the first mask
        self._threads = threads
        self._unread: list[int] = []
        self._mask: Future[bytes] | None = None
        self.error: str | None = None

    def next_mask(self) -> Future[bytes]:
        if self._mask is None:
            self._mask = self._threads.submit(self._compute_mask, self._unread)
        return self._mask

    def advance(self, token: int) -> None:
        self._unread, self._mask = [token], None

    def _compute_mask(self, tokens: list[int]) -> bytes:
        if not tokens:
            self._matcher = self._matcher.deep_copy()
        self._matcher.consume_tokens(tokens)
        mask = self._matcher.compute_bitmask()  # after an error, it allows only the end
        if self._matcher.is_error():
            self.error = _reason(self._matcher)
        return mask


def _reason(matcher: LLMatcher) -> str:
    """The first line of its error, without the place in a grammar that the client never saw."""
    return re.sub(r"\Aat \d+\(\d+\): ", "", matcher.get_error()).splitlines()[0][:300]
