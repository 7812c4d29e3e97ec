"""The state that all requests share, and the one step by which a new set-up takes effect."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable
from random import Random

from backends.fleet import Fleet
from backends.server import Server
from policies.lru import Lru
from policies.scheduler import Scheduler
from proxy.config_reader import ConfigError
from proxy.setup import Setup
from tracing.loop_watch import LoopWatch
from tracing.metrics import RequestMetrics
from tracing.settings import TracingSettings
from tracing.tracer import Tracer, TracingError

log = logging.getLogger("tokenlane")

_MAX_STORED_RESPONSES = 100_000
_LAST_EXPORT_S = 5.0


class Service:
    def __init__(self, setup: Setup, clock: Callable[[], float] = time.monotonic) -> None:
        self.clock = clock
        self.traces: Counter[str] = Counter(exported=0, failed=0, dropped=0)
        self.reloads: Counter[str] = Counter(applied=0, refused=0)
        self.policy_errors: Counter[str] = Counter()
        self.is_config_current = True
        self.is_draining = False
        self.cutoffs: set[asyncio.Timeout] = set()
        """One for each request being served, by which a shutdown can end it."""
        self.response_owners: Lru[str, Server] = Lru(_MAX_STORED_RESPONSES)
        self.tracer = new_tracer(setup.config.tracing, self.traces)
        self.metrics = RequestMetrics()
        self.loop_watch = LoopWatch(clock)
        self.scheduler = Scheduler(
            setup.rules,
            clock=clock,
            rng=Random(),
            set_alarm=self._set_alarm,
            on_policy_error=self._on_policy_error,
        )
        self.fleet = Fleet(clock, self.scheduler.run_pass, self._on_health_change)
        self._alarm: asyncio.TimerHandle | None = None
        self._samples: set[asyncio.Task[None]] = set()
        self.apply(setup)
        self.loop_watch.start()

    def apply(self, setup: Setup) -> None:
        """All or nothing: what can fail comes first, and nothing here awaits."""
        config = setup.config
        if config.tracing != self.tracer.settings:
            old_tracer, self.tracer = self.tracer, new_tracer(config.tracing, self.traces)
            old_tracer.close(wait_s=0)
        self.config, self.routes = config, setup.routes
        self._logged_policies: set[str] = set()
        self.fleet.configure(config.backends, config.health)
        self.scheduler.configure(setup.rules, self.fleet.monitors)

    async def close(self) -> None:
        self.loop_watch.stop()
        for pending in filter(None, [self._alarm, *self._samples]):
            pending.cancel()
        await self.fleet.close()
        await asyncio.to_thread(self.tracer.close, _LAST_EXPORT_S)

    @property
    def is_ready(self) -> bool:
        return not self.is_draining and any(server.is_up for server in self.fleet.monitors)

    def sample_tokens(self, server: Server, model: str | None, text: bytes) -> None:
        """Now and then has a finished prompt tokenised, for clients that ask for no usage."""
        lengths, monitor = self.scheduler.knowledge.prompt_lengths, self.fleet.monitors.get(server)
        if monitor is None or not lengths.claim_sample(model, len(text), self.clock()):
            return

        async def sample() -> None:
            if num_tokens := await monitor.count_tokens(model, text.decode(errors="ignore")):
                lengths.learn(model, len(text), num_tokens)

        task = asyncio.create_task(sample())
        self._samples.add(task)
        task.add_done_callback(self._samples.discard)

    def _set_alarm(self, when: float) -> None:
        if self._alarm:
            self._alarm.cancel()
        delay_s = max(0.001, when - self.clock())
        self._alarm = asyncio.get_running_loop().call_later(delay_s, self.scheduler.on_alarm)

    def _on_health_change(self, server: Server) -> None:
        if not server.is_up:  # it will most likely come back restarted, with an empty cache
            self.scheduler.knowledge.prefix_index.clear(server.shadow)
            server.take_report(None)
        self.scheduler.run_pass()

    def _on_policy_error(self, name: str, error: Exception) -> None:
        self.policy_errors[name] += 1
        if name not in self._logged_policies:
            self._logged_policies.add(name)
            log.error(
                "policy %s failed, so requests go on without it; repeats are only counted",
                name,
                exc_info=error,
            )


def new_tracer(settings: TracingSettings, traces: Counter[str]) -> Tracer:
    try:
        return Tracer(settings, traces)
    except TracingError as error:
        raise ConfigError("tracing", str(error)) from None
