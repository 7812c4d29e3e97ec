"""What the index expected to be cached for a request, and the evidence of what really was."""

from collections import deque

from msgspec import Struct

from policies.api.backend import EngineReport

_MAX_UNCOUNTED = 64
# Prompt lengths are estimates, so they match a counter only to within this share.
_LENGTH_TOLERANCE = 0.1
# The same goes for the end of a match, which may fall on either side of a block's edge.
_BLOCK_MARGIN = 1.25


class Guess(Struct, eq=False):
    """The prediction for one request on one backend. All counts are in estimated tokens."""

    prompt_tokens: int
    cached_tokens: int
    block_tokens: int
    """The size of the engine's blocks, or 0 if that is unknown."""
    reload_tokens: int = 0
    """Those of the cached tokens that are only in the CPU tier."""
    is_open: bool = False
    """Whether it could be wrong, and has not been checked yet."""
    was_wrong: bool = False
    is_unsure: bool = False
    more_computed_tokens: int = 0
    """If it was nearly right, how many more tokens were computed than it said."""
    counted_tokens: int | None = None
    """The cached tokens by the backend's hit counters."""

    @property
    def rounding_tokens(self) -> float:
        """How far off it can be only because the index and the engine work in blocks."""
        return max(64, _BLOCK_MARGIN * self.block_tokens, min(self.prompt_tokens / 8, 1024))

    @property
    def spoils_timing(self) -> bool:
        """Whether the cost model would learn something false from the request's prefill."""
        return self.was_wrong or self.is_unsure or self.reload_tokens > 0

    def differs_from(self, cached_tokens: int) -> bool:
        """Whether the truth is further off than the size of blocks explains, and would matter."""
        uncached_tokens = self.prompt_tokens - self.cached_tokens
        tolerance = max(0.3 * uncached_tokens, self.rounding_tokens)
        return abs(cached_tokens - self.cached_tokens) > tolerance


class HitCounters:
    """Finds out from a backend's counters how much of a prompt was cached, for lack of usage."""

    def __init__(self) -> None:
        self._uncounted: deque[Guess] = deque(maxlen=_MAX_UNCOUNTED)
        self._last: tuple[int, int] | None = None

    def expect(self, guess: Guess) -> None:
        if self._last:
            self._uncounted.append(guess)

    def take_report(self, report: EngineReport) -> None:
        """Checks a guess, if the counters grew only by our prompts and just one was in doubt."""
        if report.cache_query_tokens is None or report.cache_hit_tokens is None:
            return
        hits = report.cache_hit_tokens + (report.offload_hit_tokens or 0)
        last, self._last = self._last, (report.cache_query_tokens, hits)
        if last is None or (queried := report.cache_query_tokens - last[0]) <= 0:
            return
        started, total = [], 0
        while self._uncounted and total < queried * (1 - _LENGTH_TOLERANCE):
            started.append(guess := self._uncounted.popleft())
            total += guess.prompt_tokens
        in_doubt = [guess for guess in started if guess.is_open]
        if abs(total - queried) > _LENGTH_TOLERANCE * queried:
            self._uncounted.clear()  # they are out of step, or others use the backend too
        elif len(in_doubt) == 1 and in_doubt[0].counted_tokens is None:
            others = sum(guess.cached_tokens for guess in started if not guess.is_open)
            in_doubt[0].counted_tokens = max(0, (hits - last[1]) * total // queried - others)
