"""Tracks whether a backend is in service: up by its probes, not ejected, and not draining.

A frozen engine can pass its probes, so a probe never ends an ejection; only time does.
"""

import asyncio
import logging
import math
from collections.abc import Callable

from backends.settings import HealthSettings
from policies.predict.slots import Slots
from policies.scheduler.backend import Backend
from policies.scheduler.scheduler import Scheduler

log = logging.getLogger("tokenlane.backends")

# After two refusals in a row, a backend is avoided for a time that doubles between these.
_MIN_BACKOFF_S, _MAX_BACKOFF_S = 0.1, 5.0
_MAX_RETRY_AFTER_S, _MAX_HOSTED_RETRY_AFTER_S = 60.0, 3600.0
_RECENT_REFUSAL_S = 1.0
_MOVE_RETRY_S = 1.0


class Health:
    def __init__(self, backend: Backend, scheduler: Scheduler) -> None:
        self.settings = HealthSettings()
        self._backend = backend
        self._scheduler = scheduler
        self._clock = scheduler.clock
        self.is_known = self._has_been_up = False
        self._num_passes = self._num_misses = self._num_faults = 0
        self._last_eject_s = 0.0
        self._backoff_s: float | None = None
        self._refused_at = -math.inf
        self.movers: set[Callable[[], None]] = set()
        """For each running call, a function that moves its request elsewhere if it can."""
        self._drain_timer: asyncio.TimerHandle | None = None

    @property
    def is_ejected(self) -> bool:
        return self._clock() < self._backend.ejected_until

    def probe_passed(self) -> None:
        self._num_passes, self._num_misses = self._num_passes + 1, 0
        if not self._backend.is_up and self._num_passes >= self.settings.up_after_probes:
            self.put_in_service()

    def put_in_service(self) -> None:
        log.info("%s is up", self._backend.key)
        self.begin_slow_start()
        self._set_up(True)

    def probe_failed(self, why: str) -> None:
        self._num_passes, self._num_misses = 0, self._num_misses + 1
        if not self._backend.is_up or self._num_misses >= self.settings.down_after_probes:
            self.mark_down(why)

    def mark_down(self, why: str) -> None:
        self._num_passes = 0
        if self._backend.is_up or not self.is_known:
            log.warning("%s is down: %s", self._backend.key, why)
            self._set_up(False)

    @property
    def is_refusing(self) -> bool:
        """Whether it refused or failed its last request, or another one a moment ago."""
        return self._backoff_s is not None or self._clock() - self._refused_at < _RECENT_REFUSAL_S

    def request_refused(self, retry_after_s: float | None) -> None:
        """Steers traffic away, since a backend that fails at once looks idle and would draw it."""
        backend, now = self._backend, self._clock()
        if self._backoff_s is None:
            self._backoff_s = 0.0
        elif now >= backend.shunned_until:
            self._backoff_s = min(max(2 * self._backoff_s, _MIN_BACKOFF_S), _MAX_BACKOFF_S)
        longest_s = _MAX_HOSTED_RETRY_AFTER_S if backend.is_hosted else _MAX_RETRY_AFTER_S
        wait_s = max(self._backoff_s, min(retry_after_s or 0, longest_s))
        backend.shunned_until, self._refused_at = max(backend.shunned_until, now + wait_s), now

    def request_accepted(self) -> None:
        self._backoff_s = None

    def request_succeeded(self) -> None:
        if self._num_faults and not self.is_ejected:
            if self._last_eject_s:
                log.info("%s is serving again", self._backend.key)
            self._num_faults, self._last_eject_s = 0, 0.0

    def request_faulted(self, why: str) -> None:
        """Counts a fault. The first one after an ejection ejects it again, for twice as long."""
        if self.is_ejected:
            return
        self._num_faults += 1
        if self._num_faults >= self.settings.eject_after_faults:
            self.eject(f"after {self._num_faults} faults in a row, the last being {why}")

    def eject(self, why: str) -> None:
        eject_s = min(2 * self._last_eject_s or self.settings.eject_s, self.settings.max_eject_s)
        self._last_eject_s, self._num_faults = eject_s, self.settings.eject_after_faults
        self._backend.ejected_until = self._clock() + eject_s
        self.begin_slow_start()
        log.warning("%s is ejected for %g s %s", self._backend.key, eject_s, why)
        self._scheduler.run_pass()

    def begin_slow_start(self) -> None:
        self._backend.slow_start = (
            max(self._clock(), self._backend.ejected_until),
            self.settings.ramp_s,
        )

    def _move_requests(self) -> None:
        for move in list(self.movers):
            move()
        if (
            self._backend.num_own or self.movers
        ):  # some may be connecting, or have nowhere to go yet
            loop = asyncio.get_running_loop()
            self._drain_timer = loop.call_later(_MOVE_RETRY_S, self._move_requests)

    def set_draining(self, is_draining: bool, deadline_s: float | None = None) -> None:
        """Starts or ends a drain. Requests still running after `deadline_s` are moved elsewhere."""
        backend = self._backend
        if self._drain_timer:
            self._drain_timer.cancel()
        if is_draining and deadline_s is not None:
            self._drain_timer = asyncio.get_running_loop().call_later(
                deadline_s, self._move_requests
            )
        if backend.is_draining == is_draining:
            return
        backend.is_draining = is_draining
        if is_draining:
            log.info("%s is draining its %d requests", backend.key, backend.num_in_flight)
            self._scheduler.note_loss()
        else:
            log.info("%s is no longer draining", backend.key)
            self.begin_slow_start()
        self._scheduler.run_pass()

    def _set_up(self, is_up: bool) -> None:
        backend, scheduler = self._backend, self._scheduler
        self._has_been_up |= is_up
        self.is_known, backend.is_up = True, is_up
        if not is_up:  # it will most likely come back restarted, with an empty cache
            scheduler.note_restart(backend)
            backend.take_report(None, self._clock())
            backend.slots = Slots()
            backend.batch.learn_afresh(scheduler.estimates.costs)
            if self._has_been_up:
                scheduler.note_loss()
        scheduler.run_pass()
