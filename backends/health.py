"""Two separate verdicts on a backend: up or down by probes, and ejected by real traffic.

A frozen engine can pass its probes, so a probe never ends an ejection; only time does.
"""

import logging
from collections.abc import Callable

from backends.settings import HealthSettings
from policies.scheduler.backend import Backend

log = logging.getLogger("tokenlane.backends")


class Health:
    def __init__(
        self, backend: Backend, clock: Callable[[], float], on_change: Callable[[], None]
    ) -> None:
        self.settings = HealthSettings()
        self._backend = backend
        self._clock = clock
        self._on_change = on_change
        self._is_judged = self.has_been_up = False
        self._num_passes = self._num_misses = self._num_faults = 0
        self._last_eject_s = 0.0

    @property
    def is_ejected(self) -> bool:
        return self._clock() < self._backend.ejected_until

    def probe_passed(self) -> None:
        self._num_passes, self._num_misses = self._num_passes + 1, 0
        if not self._backend.is_up and self._num_passes >= self.settings.up_after_probes:
            log.info("%s is up", self._backend.name)
            self.begin_slow_start()
            self._set_up(True)

    def probe_failed(self, why: str) -> None:
        self._num_passes, self._num_misses = 0, self._num_misses + 1
        if not self._backend.is_up or self._num_misses >= self.settings.down_after_probes:
            self.mark_down(why)

    def mark_down(self, why: str) -> None:
        self._num_passes = 0
        if self._backend.is_up or not self._is_judged:
            log.warning("%s is down: %s", self._backend.name, why)
            self._set_up(False)

    def request_succeeded(self) -> None:
        if self._num_faults and not self.is_ejected:
            if self._last_eject_s:
                log.info("%s is serving again", self._backend.name)
            self._num_faults, self._last_eject_s = 0, 0.0

    def request_faulted(self, why: str) -> None:
        """The streak survives an ejection, so one more fault after it ejects for twice as long."""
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
        log.warning("%s is ejected for %g s %s", self._backend.name, eject_s, why)
        self._on_change()

    def begin_slow_start(self) -> None:
        self._backend.slow_start = (
            max(self._clock(), self._backend.ejected_until),
            self.settings.ramp_s,
        )

    def _set_up(self, is_up: bool) -> None:
        self.has_been_up |= is_up
        self._is_judged, self._backend.is_up = True, is_up
        self._on_change()
