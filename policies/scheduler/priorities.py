"""Keeps lower priorities in the proxy when an engine would only queue them.

An engine serves its queue in order of arrival, so whatever waits there is ahead of every later
request, however urgent. In the proxy, the queue policy decides who goes next.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from policies.api import Request
from policies.predict.busy_share import BusyShare
from policies.scheduler.backend import Backend
from policies.scheduler.lease import Lease, LeaseObserver

_MEMORY_S = 15.0
_FORGET_AFTER_S = 600.0
# Arrivals are taken to be random, and the headroom covers this many standard deviations.
_DEVIATIONS = 2.0
# A priority whose mean number of running requests has fallen below this is forgotten.
_NEGLIGIBLE = 0.01


@dataclass(slots=True)
class _Demand:
    """What each priority runs on one backend."""

    running: Counter[int] = field(default_factory=Counter)
    mean_running: defaultdict[int, BusyShare] = field(
        default_factory=lambda: defaultdict(BusyShare)
    )
    num_decoding: int = 0


class Priorities(LeaseObserver):
    def __init__(self) -> None:
        self._top_priority = -math.inf
        self._takes_turns = False
        self._demands: defaultdict[Backend, _Demand] = defaultdict(_Demand)
        self._started_at: dict[Lease, float] = {}
        self._highest: tuple[float, float] = (-math.inf, -math.inf)
        """The highest priority of late, and when. A gateway may give ones that the config lacks."""
        self._has_seen_several = False

    def configure(
        self, top_priority: int | None, takes_turns: bool, backends: Sequence[Backend]
    ) -> None:
        """Applies a config.

        A fair queue orders only what waits, so with one any request may wait.
        """
        self._top_priority = -math.inf if top_priority is None else top_priority
        self._takes_turns = takes_turns
        for backend in self._demands.keys() - backends:
            if not backend.num_in_flight:
                del self._demands[backend]

    def with_slot(
        self, request: Request, backends: Sequence[Backend], now: float
    ) -> Sequence[Backend]:
        """The backends that should take the request now. With none, it is to wait in the proxy."""
        is_lower = request.priority < max(self._top_priority, self._highest[0])
        if not (is_lower or self._takes_turns or self._has_seen_several):
            return backends
        # With no metrics and no stream, nothing would ever show that a window is too small.
        if request.stage == "prefill" or not (request.streamed or all(b.report for b in backends)):
            return backends
        free = [each for each in backends if each.view.load < each.slots.window]
        num_free = sum(each.slots.window - each.view.load for each in free)
        if num_free > self._headroom(request.priority, backends, now):
            return free
        if not (is_lower or self._takes_turns):
            return backends
        for each in backends:
            each.slots.is_holding_back = True
        return ()

    def on_start(self, lease: Lease, now: float) -> None:
        priority = lease.request.priority
        self._demands[lease.backend].running[priority] += 1
        self._started_at[lease] = now
        highest, seen_at = self._highest
        self._has_seen_several |= priority != highest != -math.inf
        if priority >= highest or now - seen_at > _FORGET_AFTER_S:
            self._highest = priority, now

    def on_first_token(self, lease: Lease, now: float) -> None:
        backend, demand = lease.backend, self._demands[lease.backend]
        demand.num_decoding += 1
        if backend.report is None and lease.request.stage == "whole":
            waited_s = now - self._started_at[lease]
            backend.slots.note_first_token(
                waited_s, lease.uncached_tokens, demand.num_decoding, now
            )
        # Time in an engine's queue takes no slot. Counted, it would inflate the headroom for long.
        prefill_s = lease.forecast.ttft_s - lease.forecast.wait_s if lease.forecast else 0.0
        self._started_at[lease] = max(self._started_at[lease], now - prefill_s)

    def on_end(self, lease: Lease, now: float) -> None:
        demand, priority = self._demands[lease.backend], lease.request.priority
        demand.num_decoding -= lease.token_times is not None
        demand.running[priority] -= 1
        if not demand.running[priority]:
            del demand.running[priority]
        demand.mean_running[priority].add(now - self._started_at.pop(lease), now, _MEMORY_S)
        if len(demand.mean_running) > 1:
            for faded in [
                p for p, mean in demand.mean_running.items() if mean.at(now) < _NEGLIGIBLE / 100
            ]:
                del demand.mean_running[faded]

    def _headroom(self, priority: int, backends: Sequence[Backend], now: float) -> float:
        """The slots to leave free, beyond those that higher priorities are using."""
        mean, num_running = 0.0, 0
        for demand in map(self._demands.__getitem__, backends):
            mean += sum(each.at(now) for p, each in demand.mean_running.items() if p > priority)
            num_running += sum(count for p, count in demand.running.items() if p > priority)
        if mean < _NEGLIGIBLE:
            return 0
        wanted = round(mean + _DEVIATIONS * math.sqrt(mean)) - num_running
        # A lower priority is slowed but never shut out, so an idle fleet takes it.
        return max(0, min(wanted, sum(each.slots.window for each in backends) - 1))
