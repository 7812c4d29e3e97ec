"""Finds the limit of a fleet by bisection over repeated runs."""

import math
from collections.abc import Callable

_RATE_PRECISION = 1.015
_MAX_RATE_FACTOR = 64
_USERS_PRECISION = 1.03
MAX_BACKENDS = 1024
MAX_USERS = 4096


def highest_rate(is_good: Callable[[float], bool], start: float) -> float | None:
    """The highest good rate, to within 1.5%.

    It is None if even a 64th of `start` fails, and infinite if 64 times `start` passes.
    """
    passes, factor = is_good(start), 1.1
    near = start
    while is_good(far := near * factor if passes else near / factor) == passes:
        if not 1 / _MAX_RATE_FACTOR < far / start < _MAX_RATE_FACTOR:
            return math.inf if passes else None
        near, factor = far, min(factor**2, 4)
    good, bad = (near, far) if passes else (far, near)
    while bad / good > _RATE_PRECISION:
        middle = math.sqrt(good * bad)
        good, bad = (middle, bad) if is_good(middle) else (good, middle)
    return good


def fewest_backends(is_good: Callable[[int], bool], start: int) -> int | None:
    """The smallest good number of backends, or None if `MAX_BACKENDS` are too few."""
    bad, good, step = 0, start, 1
    while not is_good(good):
        if good >= MAX_BACKENDS:
            return None
        bad, good, step = good, min(good + step, MAX_BACKENDS), 3 * step
    while not bad and good > step:  # `start` may be a close guess, so it goes down in small steps
        bad, good, step = (
            (0, good - step, 3 * step) if is_good(good - step) else (good - step, good, step)
        )
    while good - bad > 1:
        middle = (good + bad) // 2
        bad, good = (bad, middle) if is_good(middle) else (middle, good)
    return good


def most_users(is_good: Callable[[int], bool], start: int) -> int:
    """The largest good number of users, to within 3%. It is from 0 to `MAX_USERS`."""
    good, bad = 0, start
    while is_good(bad):
        if bad >= MAX_USERS:
            return bad
        good, bad = bad, min(2 * bad, MAX_USERS)
    while bad > max(good + 1, good * _USERS_PRECISION):
        middle = (good + bad) // 2
        good, bad = (middle, bad) if is_good(middle) else (good, middle)
    return good
