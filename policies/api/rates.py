"""Token buckets for requests and tokens a minute. Reloads keep them, and replicas share them."""

from dataclasses import dataclass, field

from cachetools import LRUCache

from policies.api.decisions import Pending
from policies.api.settings import PositiveInt, Settings

_MAX_KEYS = 50_000


class Rates(Settings, frozen=True):
    requests_per_minute: PositiveInt | None = None
    tokens_per_minute: PositiveInt | None = None


@dataclass(slots=True)
class Bucket:
    """A minute's allowance, which refills evenly. It can go into debt."""

    per_minute: int | None = None
    used: float = 0.0
    at: float = 0.0

    def refill(self, per_minute: int | None, now: float) -> None:
        self.used = max(0.0, self.used - per_minute * (now - self.at) / 60) if per_minute else 0.0
        self.per_minute, self.at = per_minute, now

    def wait_s(self, amount: float) -> float:
        """How long until it has that much. A full bucket grants any amount, however large."""
        if not self.per_minute:
            return 0.0
        excess = self.used + min(amount, self.per_minute) - self.per_minute
        return max(0.0, excess * 60 / self.per_minute)


@dataclass(slots=True)
class Buckets:
    requests: Bucket = field(default_factory=Bucket)
    tokens: Bucket = field(default_factory=Bucket)


@dataclass(slots=True, eq=False)
class Reservation:
    """The outcome of asking for one request and its expected tokens."""

    key: str
    buckets: Buckets
    tokens: int
    share: float
    is_granted: bool = True
    wait_s: float = 0.0
    """If it was refused, how long until it would be granted."""
    lacks: str = ""
    """If it was refused, `requests` or `tokens`."""
    pending: Pending | None = None
    """Set while Redis is still to grant it."""
    used_tokens: int | None = None

    @property
    def headers(self) -> dict[str, str]:
        """The `x-ratelimit-*` headers that describe its buckets."""
        headers = {}
        for what, bucket in ("requests", self.buckets.requests), ("tokens", self.buckets.tokens):
            if limit := bucket.per_minute:
                used = max(0.0, bucket.used)
                headers[f"x-ratelimit-limit-{what}"] = str(limit)
                headers[f"x-ratelimit-remaining-{what}"] = str(max(0, int(limit - used)))
                headers[f"x-ratelimit-reset-{what}"] = f"{used * 60 / limit:.3f}s"
        return headers


class RateLimiter:
    def __init__(self) -> None:
        self._buckets: LRUCache[str, Buckets] = LRUCache(_MAX_KEYS)
        self._share = 1.0
        """The part of each limit that applies. It is below 1 in a replica that is cut off."""

    def reserve(self, key: str, rates: Rates, tokens: int, now: float) -> Reservation:
        """Takes one request and `tokens` from the key's buckets, if both have that much."""
        buckets, share = self._buckets_of(key), self._share
        buckets.requests.refill(rates.requests_per_minute, now)
        buckets.tokens.refill(rates.tokens_per_minute, now)
        waits_s = {
            "requests": buckets.requests.wait_s(1 / share),
            "tokens": buckets.tokens.wait_s(tokens / share),
        }
        if wait_s := waits_s[lacks := max(waits_s, key=waits_s.__getitem__)]:
            return Reservation(key, buckets, tokens, share, False, wait_s, lacks)
        buckets.requests.used += 1 / share
        buckets.tokens.used += tokens / share
        return Reservation(key, buckets, tokens, share)

    def settle(self, reservation: Reservation, used_tokens: int) -> None:
        """Replaces the tokens that were reserved by those that were used."""
        reservation.used_tokens = used_tokens
        if reservation.is_granted:
            more_tokens = used_tokens - reservation.tokens
            reservation.buckets.tokens.used += more_tokens / reservation.share

    def _buckets_of(self, key: str) -> Buckets:
        return self._buckets.get(key) or self._buckets.setdefault(key, Buckets())
