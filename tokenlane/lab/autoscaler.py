"""Scales a simulated fleet by `backends_needed`, as Kubernetes' HPA does with its defaults."""

import math
from collections import deque
from statistics import fmean
from typing import NamedTuple

from policies.scheduler.backend import Backend
from policies.scheduler.demand import Trend, backends_needed
from tokenlane.lab.simulation import Simulation

_SYNC_S = 15
_AVERAGE_S = 60
_STABILISATION_S = 300
_TOLERANCE = 0.1
# One step adds no more than this many, or than there are.
_MAX_ADDED = 4


class FleetSize(NamedTuple):
    at_s: float
    needed: float
    serving: int
    paid: int
    """Those that serve, start or drain."""


class Autoscaler:
    def __init__(self, simulation: Simulation, start_s: float) -> None:
        self._simulation, self._clock, self._start_s = simulation, simulation.clock, start_s
        self._trend = Trend()
        self._readings: deque[float] = deque(maxlen=_AVERAGE_S // _SYNC_S)
        self._wishes = deque([len(simulation.servers)], maxlen=_STABILISATION_S // _SYNC_S)
        self._ready_at: deque[float] = deque()
        self.history: list[FleetSize] = []
        self._clock.call_at(0, self._sync)

    @property
    def gpu_hours(self) -> float:
        return sum(each.paid for each in self.history) * _SYNC_S / 3600

    def _sync(self) -> None:
        simulation, now = self._simulation, self._clock.now
        if simulation.has_ended:
            return
        while self._ready_at and self._ready_at[0] <= now:
            self._ready_at.popleft()
            simulation.add_backend()
        for backend in list(simulation.servers):
            if backend.is_draining and not backend.num_in_flight:
                simulation.remove_backend(backend)
        needed = sum(backends_needed(simulation.servers, now).values())
        self._readings.append(self._trend.lead(needed, self._start_s, now))
        serving = [backend for backend in simulation.servers if backend.is_usable]
        self._resize(serving, signal := fmean(self._readings))
        paid = len(simulation.servers) + len(self._ready_at)
        self.history.append(FleetSize(now, signal, len(serving), paid))
        self._clock.call_at(now + _SYNC_S, self._sync)

    def _resize(self, serving: list[Backend], signal: float) -> None:
        count = len(serving) + len(self._ready_at)
        wish = count if abs(signal / count - 1) <= _TOLERANCE else max(1, math.ceil(signal))
        self._wishes.append(wish)
        for _ in range(min(wish - count, max(_MAX_ADDED, count))):
            self._ready_at.append(self._clock.now + self._start_s)
        for _ in range(count - max(self._wishes)):  # the newest go first
            if self._ready_at:
                self._ready_at.pop()
            else:
                serving.pop().is_draining = True
