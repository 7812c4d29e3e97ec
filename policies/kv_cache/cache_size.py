"""How many of our tokens a cache holds, as reported and then corrected by its hits and misses.

It may hold fewer than it reports, because others use it too. A CPU tier is reported in bytes, and
some servers report nothing.
"""

# A miss on something this fresh, as a share of what is stored, is not for lack of room.
_TOO_FRESH = 0.15
# One request changes the estimate by this share at most.
_MAX_CHANGE = 0.15
# A hit near the end of the cache adds this share, so that an estimate that is too low recovers.
_NEAR_THE_END, _GROWTH = 0.7, 0.004
_TRUST_SAMPLES = 32
# No model in common use needs less.
_LEAST_BYTES_PER_TOKEN = 16_384


class CacheSize:
    def __init__(self) -> None:
        self.default_tokens = 0
        self.reported_tokens: int | None = None
        self.upper_bound: int | None = None
        """What to start from if it is not reported in tokens."""
        self.hit_share = 1.0
        """Of the recent prompts that were taken to be cached, the share that were."""
        self._learnt_tokens: float | None = None

    @property
    def tokens(self) -> int:
        if (limit := self.reported_tokens) is None:
            limit = self.default_tokens if self.upper_bound is None else self.upper_bound
        return limit if self._learnt_tokens is None else min(limit, int(self._learnt_tokens))

    @property
    def known_tokens(self) -> int | None:
        """The capacity, unless that is only a guess."""
        is_known = self.reported_tokens is not None or self._learnt_tokens is not None
        return self.tokens if is_known else None

    def set_bytes(self, size_bytes: int | None) -> None:
        """Takes the size of a CPU tier. Misses then show how many tokens it really holds."""
        if (upper_bound := (size_bytes or 0) // _LEAST_BYTES_PER_TOKEN) != self.upper_bound:
            self.upper_bound = upper_bound
            self.forget()

    def note_hit(self, depth_tokens: int) -> None:
        """Notes that a prompt was still cached behind that many newer tokens, its own included."""
        self.hit_share += (1 - self.hit_share) / _TRUST_SAMPLES
        if self._learnt_tokens is not None and depth_tokens > _NEAR_THE_END * self.tokens:
            self._learnt_tokens = max(depth_tokens, self.tokens * (1 + _GROWTH))

    def note_miss(self, depth_tokens: int, stored_tokens: int) -> None:
        """Notes that a prompt was gone from that depth on, while the index held `stored_tokens`."""
        self.hit_share -= self.hit_share / _TRUST_SAMPLES
        if depth_tokens > _TOO_FRESH * (held_tokens := min(stored_tokens, self.tokens)):
            self._learnt_tokens = max(depth_tokens, held_tokens * (1 - _MAX_CHANGE))

    def forget(self) -> None:
        self._learnt_tokens, self.hit_share = None, 1.0
