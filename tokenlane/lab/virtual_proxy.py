"""The proxy's scheduler, health and retries on a virtual clock, with no sockets."""

import logging
from collections.abc import Callable, Iterable
from random import Random

from backends.health import Health
from backends.settings import HealthSettings
from backends.simulated.virtual_time import VirtualClock
from policies.scheduler.backend import Backend
from policies.scheduler.rules import Rules
from policies.scheduler.scheduler import Scheduler
from proxy.config.schema import Config
from proxy.lifecycle.attempts import RetryBudget, Shared

# Keeps the warnings about simulated backends, such as an ejection, off the terminal.
logging.getLogger("tokenlane.backends").addHandler(logging.NullHandler())


class VirtualProxy:
    def __init__(
        self, rules: Rules, config: Config, seed: int, on_error: Callable[[str, Exception], None]
    ) -> None:
        self.clock = VirtualClock()
        self.scheduler = Scheduler(
            rules,
            clock=lambda: self.clock.now,
            rng=Random(seed),
            set_timer=self._set_timer,
            on_error=on_error,
        )
        self._health: dict[Backend, Health] = {}
        self.shared = Shared(
            self.scheduler,
            RetryBudget(config.limits, self.scheduler.clock),
            self._health.__getitem__,
        )
        self._health_settings: HealthSettings = config.health
        self._timer_at: float | None = None

    def configure(self, rules: Rules, backends: Iterable[Backend]) -> None:
        """Applies the rules and the backends. A new backend starts as up."""
        for backend in (backends := list(backends)):
            if backend not in self._health:
                backend.is_up, self._health[backend] = True, Health(backend, self.scheduler)
                self._health[backend].settings = self._health_settings
        self.scheduler.configure(rules, backends)

    def _set_timer(self, when: float) -> None:
        def fire() -> None:
            if self._timer_at == when:
                self.scheduler.on_timer()

        self._timer_at = when
        self.clock.call_at(when, fire)
