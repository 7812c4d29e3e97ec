"""Keeps lower priorities in the proxy when an engine would only queue them.

An engine serves its queue in order of arrival, so whatever waits there is ahead of every later
request, however urgent. In the proxy, the queue policy decides who goes next.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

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
        self.is_active = False
        """Whether requests can differ in priority, or take turns. Until then it observes none."""
        self._top_priority = -math.inf
        self._takes_turns = False
        self._demands: WeakKeyDictionary[Backend, _Demand] = WeakKeyDictionary()
        self._started_at: dict[Lease, float] = {}
        self._highest: tuple[float, float] = (-math.inf, -math.inf)
        """The highest priority of late, and when. A gateway may give ones that the config lacks."""

    def configure(self, top_priority: int | None, takes_turns: bool) -> None:
        """Applies a config. A fair queue orders only what waits, so with one any request may."""
        self._top_priority = -math.inf if top_priority is None else top_priority
        self._takes_turns = takes_turns
        self.is_active |= takes_turns or top_priority is not None

    def is_needed_for(self, request: Request, now: float) -> bool:
        """Becomes active if the request's priority is not that of all before it."""
        priority = request.priority
        self.is_active = self._highest[0] not in (priority, -math.inf)
        if not self.is_active:
            self._highest = priority, now
        return self.is_active

    def with_slot(
        self, request: Request, backends: Sequence[Backend], now: float
    ) -> Sequence[Backend]:
        """The backends that should take the request now. With none, it is to wait in the proxy."""
        # With no metrics and no stream, nothing would ever show that a window is too small.
        if request.stage == "prefill" or not (request.streamed or all(b.report for b in backends)):
            return backends
        free = {each: each.capacity(request, now).free_slots for each in backends}
        if sum(free.values()) > self._headroom(request.priority, backends, now):
            return [each for each in backends if free[each]]
        is_lower = request.priority < max(self._top_priority, self._highest[0])
        return () if is_lower or self._takes_turns else backends

    def on_start(self, lease: Lease, now: float) -> None:
        priority = lease.request.priority
        self._demands.setdefault(lease.backend, _Demand()).running[priority] += 1
        self._started_at[lease] = now
        if priority >= self._highest[0] or now - self._highest[1] > _FORGET_AFTER_S:
            self._highest = priority, now

    def on_first_token(self, lease: Lease, now: float) -> None:
        if lease not in self._started_at:
            return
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
        if lease not in self._started_at or (demand := self._demands.get(lease.backend)) is None:
            return
        priority = lease.request.priority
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
        for demand in filter(None, map(self._demands.get, backends)):
            mean += sum(each.at(now) for p, each in demand.mean_running.items() if p > priority)
            num_running += sum(count for p, count in demand.running.items() if p > priority)
        if mean < _NEGLIGIBLE:
            return 0
        wanted = round(mean + _DEVIATIONS * math.sqrt(mean)) - num_running
        # A lower priority is slowed but never shut out, so an idle fleet takes it.
        return max(0, min(wanted, sum(each.slots.window for each in backends) - 1))
