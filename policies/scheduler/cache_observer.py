"""Keeps the indexes of each backend's prefix cache, and corrects them by what it reports."""

import math

from msgspec import Struct

from policies.api import Request
from policies.kv_cache.approximate import ApproximateCache, PrefixIndex, Run
from policies.kv_cache.guesses import Guess
from policies.kv_cache.sessions import Context, Kind, Sessions
from policies.scheduler.lease import Lease, LeaseObserver

# A shorter match tells too little about a cache, and is too cheap to matter.
_MIN_CHECKED_TOKENS = 256
# A first token shows a miss if it is late by this share of the time that computing would take.
_LATE_SHARE = 0.5


class _Entry(Struct):
    """What is kept about a lease between its arrival and its end."""

    runs: list[tuple[ApproximateCache, Run, int]]
    """Its run in each tier, and the number of its blocks that were there before."""
    depth_tokens: int = 0
    """The tokens in the largest tier that were newer than the end of its match."""
    shared_tokens: int = 0
    """The part of its match that others had used since."""
    late_s: float | None = None
    """How much longer than predicted its prefill took."""


class SessionObserver(LeaseObserver):
    """Notes the turns of sessions."""

    def __init__(self, sessions: Sessions) -> None:
        self._sessions = sessions
        self._contexts: dict[Lease, Context] = {}

    def on_start(self, lease: Lease, now: float) -> None:
        request = lease.request
        if request.session and request.stage != "prefill":
            self._contexts[lease] = self._sessions.begin_turn(request, request.session)

    def on_end(self, lease: Lease, now: float) -> None:
        if context := self._contexts.pop(lease, None):
            self._sessions.end_turn(context, lease.ending != "fail", now)


class CacheObserver(LeaseObserver):
    def __init__(self, index: PrefixIndex) -> None:
        self._index = index
        self._entries: dict[Lease, _Entry] = {}

    def on_arrival(self, lease: Lease, now: float) -> None:
        """Stores the prompt at once, so that a burst with one prefix follows its first request."""
        backend, request = lease.backend, lease.request
        entry = self._entries[lease] = _Entry([])
        if request.stage != "decode":
            self._guess(lease, entry)
        for cache in backend.tiers:
            num_blocks_before = cache.cached_blocks(request)
            if run := self._index.pin(cache, request, now):
                run.kind = Kind.of(request)
                entry.runs.append((cache, run, num_blocks_before))
        if backend.precise and not lease.is_remote:
            lease.reason += f"; {backend.precise.expect(request)}"

    def on_first_token(self, lease: Lease, now: float) -> None:
        if lease.request.stage == "decode":
            return
        if lease.backend.precise:
            lease.backend.precise.note_computed(lease.request, now)
        if lease.forecast and lease.sequence and lease.request.streamed and not lease.is_remote:
            self._entries[lease].late_s = now - lease.sequence.due_at

    def on_end(self, lease: Lease, now: float) -> None:
        backend, request = lease.backend, lease.request
        if (entry := self._entries.pop(lease, None)) is None:
            return
        was_computed = _was_computed(lease, now)
        if lease.guess and lease.guess.is_open:
            lease.guess.is_open = False
            if was_computed:
                _check(lease, lease.guess, entry)
        for cache, run, num_blocks_before in entry.runs:
            if was_computed:
                self._index.unpin(cache, run, lease.usage.output_tokens or 0, now)
            else:
                self._index.retract(cache, run, num_blocks_before)
        if backend.precise:
            if lease.ending == "finish":
                backend.precise.note_computed(request, now)
            backend.precise.withdraw(request)

    def _guess(self, lease: Lease, entry: _Entry) -> None:
        backend, request, cache = lease.backend, lease.request, lease.backend.tiers[-1]
        block_tokens = (backend.report.block_tokens or 0) if backend.report else 0
        guess = lease.guess = Guess(request.prompt_tokens, lease.cached_tokens, block_tokens)
        backend.hit_counters.expect(guess)
        # Its first token will wait for a slot, and so tell nothing about its prefill.
        guess.is_unsure = backend.view.load > (backend.slots.limit or math.inf)
        if backend.has_cpu_tier:
            guess.reload_tokens = lease.cached_tokens - backend.gpu_cached_tokens(request)
        elif backend.precise and backend.precise.cached_tokens(request) is not None:
            _correct_by_events(request, cache, guess)
            return
        kept_tokens = request.session.kept_tokens if request.session else 0
        if max(kept_tokens, lease.cached_tokens) < _MIN_CHECKED_TOKENS:
            return
        run = cache.deepest_run(request)
        guess.is_open = kept_tokens > lease.cached_tokens or bool(run and not run.pinned_for)
        if run and guess.is_open:
            entry.depth_tokens = cache.tokens_outliving(run)
            entry.shared_tokens = request.tokens_in_blocks(run.depth)


def _correct_by_events(request: Request, cache: ApproximateCache, precise: Guess) -> None:
    """Teaches the approximate index, from which the room in a cache is judged, what events show."""
    guess = Guess(request.prompt_tokens, cache.cached_tokens(request), precise.block_tokens)
    run = cache.deepest_run(request)
    if run and not run.pinned_for and guess.cached_tokens >= _MIN_CHECKED_TOKENS:
        entry = _Entry([], cache.tokens_outliving(run), request.tokens_in_blocks(run.depth))
        _teach(cache, guess, precise.cached_tokens, entry)


def _was_computed(lease: Lease, now: float) -> bool:
    """Whether the backend finished the prefill of a request that has ended."""
    if lease.ending == "finish" or lease.token_times is not None:
        return True
    if lease.ending == "fail" or lease.request.streamed:
        return False
    lease.backend.batch.advance(now)
    return lease.is_decoding


def _check(lease: Lease, guess: Guess, entry: _Entry) -> None:
    """Checks a prediction of cached tokens against the best evidence that there is."""
    backend, cache = lease.backend, lease.backend.tiers[-1]
    if (cached_tokens := _reported_tokens(lease, guess)) is None:
        cached_tokens = _timed_tokens(lease, guess, entry)
    if lease.usage.cached_tokens is None:  # nothing else is exact enough for a short prefill
        guess.is_unsure |= _is_unsure(lease, guess, entry)
    if cached_tokens is None:
        return
    guess.was_wrong = guess.differs_from(cached_tokens)
    _teach(cache, guess, cached_tokens, entry)
    if guess.was_wrong:
        return
    guess.more_computed_tokens, forecast = guess.cached_tokens - cached_tokens, lease.forecast
    is_long_reload = guess.reload_tokens > guess.prompt_tokens / 2
    if is_long_reload and entry.late_s is not None and forecast and not forecast.wait_s:
        computing_s = guess.more_computed_tokens * forecast.prefill_token_s
        taken_s = forecast.transfer_s + entry.late_s - computing_s
        backend.cpu_tier.learn_reload(guess.reload_tokens, taken_s)


def _teach(cache: ApproximateCache, guess: Guess, cached_tokens: int, entry: _Entry) -> None:
    """Corrects the cache's capacity by what was really cached."""
    depth_tokens = entry.depth_tokens + max(0, cached_tokens - entry.shared_tokens)
    if not guess.differs_from(cached_tokens):
        if guess.cached_tokens - entry.shared_tokens >= _MIN_CHECKED_TOKENS:
            cache.capacity.note_hit(depth_tokens)
    elif cached_tokens > guess.cached_tokens:
        cache.capacity.note_surprise(cached_tokens - guess.cached_tokens)
    elif cached_tokens < 0.9 * guess.cached_tokens:
        cache.capacity.note_miss(depth_tokens, cache.num_tokens)


def _is_unsure(lease: Lease, guess: Guess, entry: _Entry) -> bool:
    """Whether a guess that nothing has confirmed is too rough for the cost model to learn from."""
    is_later_turn = bool(lease.request.session and lease.request.session.kept_tokens)
    if lease.forecast is None:
        return is_later_turn or entry.depth_tokens > 2 * guess.cached_tokens
    return is_later_turn and guess.prompt_tokens - guess.cached_tokens < 2 * guess.rounding_tokens


def _reported_tokens(lease: Lease, guess: Guess) -> int | None:
    """The cached tokens by usage, or else by the hit counters."""
    usage = lease.usage
    if usage.cached_tokens is not None and usage.prompt_tokens:
        return usage.cached_tokens * guess.prompt_tokens // usage.prompt_tokens
    return guess.counted_tokens


def _timed_tokens(lease: Lease, guess: Guess, entry: _Entry) -> int | None:
    """The cached tokens as the time to the first token shows them: all of its own, or none."""
    costs = lease.backend.batch.model.costs
    if guess.is_unsure or entry.late_s is None or costs is None or lease.forecast is None:
        return None
    kept_tokens = lease.request.session.kept_tokens if lease.request.session else 0
    if kept_tokens > guess.cached_tokens + guess.rounding_tokens:
        is_hit = entry.late_s < -_LATE_SHARE * lease.forecast.prefill_s
        return kept_tokens if is_hit else guess.cached_tokens
    at_stake_tokens = guess.cached_tokens - entry.shared_tokens
    recompute_s = costs.prefill_s(at_stake_tokens, guess.cached_tokens)
    if recompute_s < lease.forecast.ttft_s - lease.forecast.wait_s:
        return None  # a miss could not be told from noise
    is_miss = entry.late_s > _LATE_SHARE * recompute_s
    return entry.shared_tokens if is_miss else guess.cached_tokens
