"""Runs the proxy's own scheduler and policies over simulated servers, on a virtual clock."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import cycle, islice
from random import Random
from typing import NamedTuple

from backends.simulated.profile import Profile
from backends.simulated.virtual_time import VirtualClock, VirtualServer
from policies.scheduler.backend import Backend, Role
from policies.scheduler.scheduler import Scheduler
from proxy.config.plugins import describe
from proxy.config.setup import Setup
from tokenlane.lab.crowd import Crowd
from tokenlane.lab.jobs import Job, LabError
from tokenlane.lab.virtual_exchange import VirtualExchange, World
from tracing.records import Record


class Fleet(NamedTuple):
    num_backends: int
    profiles: Sequence[Profile] = (Profile(),)
    """Dealt to the backends in turn, as are the labels and roles of the config's backends."""
    tokens_per_event: int = 1
    num_prefill: int | None = None
    """In place of the config's roles: so many prefill and the rest decode. With 0, all do both."""


class Simulation:
    def __init__(self, setup: Setup, fleet: Fleet, seed: int = 0) -> None:
        self.clock = VirtualClock()
        self.scheduler = Scheduler(
            setup.rules,
            clock=lambda: self.clock.now,
            rng=Random(seed),
            set_timer=self._set_timer,
            on_policy_error=_stop_at_policy_error,
        )
        self.servers: dict[Backend, VirtualServer] = {}
        kinds: list[tuple[Mapping[str, str], Role]] = [
            (backend.labels, backend.role) for backend in setup.config.backends
        ] or [({}, "both")]
        dealt = zip(cycle(fleet.profiles), cycle(kinds))
        for number, (profile, (labels, role)) in enumerate(islice(dealt, fleet.num_backends)):
            backend = Backend(f"backend-{number}", labels)
            if fleet.num_prefill is None:
                backend.role = role
            elif fleet.num_prefill:
                backend.role = "prefill" if number < fleet.num_prefill else "decode"
            backend.is_up = True
            self.servers[backend] = VirtualServer(profile, self.clock)
        self.scheduler.configure(setup.rules, self.servers)
        self._world = World(
            self.clock, self.scheduler, self.servers, setup.tenants, fleet.tokens_per_event
        )
        self._scrape_interval_s = setup.config.health.metrics_interval_s
        self._timer_at: float | None = None
        self._records: dict[int, Record] = {}
        self._followers: defaultdict[int | None, list[int]] = defaultdict(list)

    def run(self, jobs: Sequence[Job]) -> list[Record]:
        """One record for each job, in their order."""
        self._jobs = jobs
        for index, job in enumerate(jobs):
            self._followers[job.follows].append(index)
        self._scrape()
        self._release_followers(None)
        self.clock.run()
        return [self._records[index] for index in range(len(jobs))]

    def play(self, crowd: Crowd) -> list[Record]:
        """One record for each request that the crowd sends, in the order of arrival."""
        jobs: list[Job] = []

        def send(job: Job, on_end: Callable[[Record], None]) -> None:
            def end(record: Record) -> None:
                self._records[index] = record
                on_end(record)

            index = len(jobs)
            jobs.append(job)
            self.clock.call_at(job.at_s, VirtualExchange(self._world, index, job, end).arrive)

        self._jobs = jobs
        crowd.start(send)
        self._scrape()
        self.clock.run()
        return sorted(self._records.values(), key=lambda record: record.arrived_s)

    def _take_record(self, index: int, record: Record) -> None:
        self._records[index] = record
        self._release_followers(index)

    def _release_followers(self, leader: int | None) -> None:
        for index in self._followers.pop(leader, ()):
            job = self._jobs[index]
            exchange = VirtualExchange(self._world, index, job, partial(self._take_record, index))
            self.clock.call_at(self.clock.now + job.at_s, exchange.arrive)

    def _scrape(self) -> None:
        now = self.clock.now
        for backend, server in self.servers.items():
            backend.take_report(server.report(), now)
        self.scheduler.run_pass()
        if len(self._records) < len(self._jobs):
            self.clock.call_at(now + self._scrape_interval_s, self._scrape)

    def _set_timer(self, when: float) -> None:
        def ring() -> None:
            if self._timer_at == when:
                self.scheduler.on_timer()

        self._timer_at = when
        self.clock.call_at(when, ring)


def _stop_at_policy_error(name: str, error: Exception) -> None:
    """The proxy would fall back on another policy, and the figures would be that one's."""
    raise LabError(f"the policy {name} failed: {describe(error)}")
