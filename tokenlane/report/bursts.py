"""Tells batches from other traffic, which records do not do by themselves.

A batch is a burst of one tenant's requests that are not streamed and whose classes set no target.
It lasts for as long as any such request of that tenant is open.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

_MIN_BURST = 32
# In a burst, requests come this many times faster than they do over the whole batch.
_BURST_FACTOR = 3
_BURST_WINDOWS_S = 1.0, 5.0


def batches_among(
    candidates: NDArray[np.bool_],
    tenants: NDArray[np.float64],
    arrived_s: NDArray[np.float64],
    ended_s: NDArray[np.float64],
    waited_for_room: NDArray[np.bool_],
) -> Iterator[NDArray[np.intp]]:
    """The rows of each batch, in order of arrival."""
    tenants = np.nan_to_num(tenants, nan=-1)
    numbers, counts = np.unique(tenants[candidates], return_counts=True)
    for tenant in numbers[counts >= _MIN_BURST]:
        rows = np.flatnonzero(candidates & (tenants == tenant))
        rows = rows[np.argsort(arrived_s[rows], kind="stable")]
        open_until_s = np.maximum.accumulate(ended_s[rows])
        for own in np.split(rows, np.flatnonzero(arrived_s[rows][1:] > open_until_s[:-1]) + 1):
            if len(own) < _MIN_BURST:
                continue
            after_s = arrived_s[own] - arrived_s[own[0]]
            rate = len(own) / max(ended_s[own].max() - arrived_s[own[0]], 1e-3)
            # A client that keeps the fleet full starts with a burst, and then keeps pace with it.
            is_paced = waited_for_room[own].mean() > 0.5 and after_s[_MIN_BURST - 1] <= 1
            if is_paced or any(
                (after_s <= window_s).sum() >= max(_MIN_BURST, _BURST_FACTOR * rate * window_s)
                for window_s in _BURST_WINDOWS_S
            ):
                yield own
