"""Notices that an engine's prefix cache has been emptied, as it is when its weights are updated.

No metric shows a reset. The evidence is a request with no cached tokens, although it extends a
prompt that the engine cannot have evicted yet.
"""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from cachetools import LRUCache

from policies.scheduler.backend import Backend
from policies.scheduler.lease import Lease, LeaseObserver

log = logging.getLogger("tokenlane.backends")

_MAX_PROMPTS = 1024
_MIN_MATCH_TOKENS = 256
# A prompt is safe from eviction until this share of the free cache has been written since.
_SAFE_SHARE = 0.25


@dataclass(slots=True)
class _History:
    """What one backend has been sent since its cache was last emptied."""

    written_tokens: int = 0
    written_at_end: LRUCache[int, int] = field(default_factory=lambda: LRUCache(_MAX_PROMPTS))
    """`written_tokens` when each prompt ended, by its last block."""
    block_tokens: int = 0
    """A multiple of its block size, from the hits that it has reported. It is 0 before any."""


class ResetDetector(LeaseObserver):
    """Compares the cache hits that a backend reports with the prompts that it was sent."""

    def __init__(self, forget_cache: Callable[[Backend], None]) -> None:
        self._forget_cache = forget_cache
        self._histories: WeakKeyDictionary[Backend, _History] = WeakKeyDictionary()
        self._follow_ups: dict[Lease, tuple[_History, int]] = {}
        """The requests that extend an earlier prompt, with `written_tokens` at its end."""

    def on_start(self, lease: Lease, now: float) -> None:
        backend, request = lease.backend, lease.request
        if (history := self._histories.get(backend)) is None:
            history = self._histories[backend] = _History()
        history.written_tokens += lease.uncached_tokens
        may_judge = history.block_tokens and lease.cached_tokens >= _MIN_MATCH_TOKENS
        if may_judge and (depth := backend.approximate.cached_blocks(request)):
            written_tokens = history.written_at_end.get(request.prompt.blocks[depth - 1])
            if written_tokens is not None and request.stage == "whole":
                self._follow_ups[lease] = history, written_tokens

    def on_end(self, lease: Lease, now: float) -> None:
        backend, request, usage = lease.backend, lease.request, lease.usage
        history_at_start, written_then = self._follow_ups.pop(lease, (None, 0))
        if lease.ending != "finish" or (history := self._histories.get(backend)) is None:
            return
        is_miss = usage.cached_tokens == 0 and history_at_start is history
        if is_miss and _cannot_be_evicted(lease, history, history.written_tokens - written_then):
            log.info("%s has had its cache reset, so its index is emptied", backend.key)
            del self._histories[backend]
            self._forget_cache(backend)
        elif usage.cached_tokens is not None and request.prompt.blocks:
            history.block_tokens = math.gcd(history.block_tokens, usage.cached_tokens)
            unexpected_tokens = max(0, lease.cached_tokens - usage.cached_tokens)
            history.written_tokens += unexpected_tokens + (usage.output_tokens or 0)
            history.written_at_end[request.prompt.blocks[-1]] = history.written_tokens


def _cannot_be_evicted(lease: Lease, history: _History, written_since_tokens: int) -> bool:
    """Whether only a reset can have taken the request's match out of the cache."""
    report = lease.backend.report
    if not (report and report.kv_capacity_tokens):
        return False
    if report.num_waiting or lease.backend.batch.num_foreign:  # more is written than was counted
        return False
    free_tokens = report.kv_capacity_tokens * (1 - (report.kv_usage or 0))
    # A shorter match might not cover a whole block, which has thousands of tokens in hybrid models.
    is_long = lease.cached_tokens >= 2 * max(history.block_tokens, lease.backend.block_tokens)
    return is_long and written_since_tokens < _SAFE_SHARE * free_tokens
