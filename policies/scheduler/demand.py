"""The autoscaling signal: how many backends the offered load calls for."""

import math
from collections.abc import Iterable

from policies.api.backend import Role
from policies.scheduler.backend import Backend
from policies.scheduler.capacity import TARGET_UTILISATION

# The trend is the difference between the means over these two times.
_RECENT_S, _PAST_S = 120.0, 480.0
# A trend does not go on for ever, and a step looks like a steep one.
_MAX_LEAD = 1.5


def backends_needed(backends: Iterable[Backend], now: float) -> dict[Role, float]:
    """How many backends the offered load calls for, including what waits or was refused."""
    needed: dict[Role, float] = {}
    for backend in backends:
        share = backend.capacity(None, now).load_share * backend.demand.overload(now)
        share *= backend.is_up / TARGET_UTILISATION
        needed[backend.role] = needed.get(backend.role, 0.0) + share
    return needed


class Trend:
    """Leads a rising number of backends, since a new one takes minutes to start."""

    def __init__(self) -> None:
        self._recent = self._past = 0.0
        self._first_at: float | None = None
        self._read_at = 0.0

    def lead(self, needed: float, start_s: float, now: float) -> float:
        """Takes a reading, and returns what it will be once a backend has started."""
        if self._first_at is None:
            self._first_at = self._read_at = now
        elapsed_s, age_s, self._read_at = now - self._read_at, now - self._first_at, now
        # Both are plain means until they are old enough, so a young proxy sees no trend.
        plain = elapsed_s / age_s if age_s else 1.0
        self._recent += (needed - self._recent) * max(plain, -math.expm1(-elapsed_s / _RECENT_S))
        self._past += (needed - self._past) * max(plain, -math.expm1(-elapsed_s / _PAST_S))
        rise = max(0.0, self._recent - self._past) / (_PAST_S - _RECENT_S) * start_s
        return min(needed + rise, _MAX_LEAD * needed)
