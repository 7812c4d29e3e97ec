"""Runs the proxy's own scheduler and policies over simulated servers, on a virtual clock."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from random import Random
from typing import NamedTuple

from backends.settings import ANY_MODEL
from backends.simulated.profile import Profile
from backends.simulated.virtual_time import VirtualServer
from policies.scheduler.backend import Backend
from proxy.config.plugins import describe
from proxy.config.setup import Setup
from tokenlane.lab.closed_loop import ClosedLoop
from tokenlane.lab.jobs import Job, LabError
from tokenlane.lab.virtual_exchange import SimulationState, VirtualExchange
from tokenlane.lab.virtual_proxy import VirtualProxy
from tracing.judge import Grade, grade_of
from tracing.records import Record

_CHECK_INTERVAL_S = 20.0


class SimulatedFleet(NamedTuple):
    """The simulated servers."""

    num_backends: int
    profiles: Sequence[Profile] = (Profile(),)
    """The backends take these in turn, as they do the config's labels, roles and models."""
    tokens_per_event: int = 1
    num_prefill: int | None = None
    """If set, this many backends prefill and the rest decode, or with 0 all do both."""
    error_shares: Sequence[float] = (0.0,)
    """The share of requests that a backend answers with 503. The backends take these in turn."""
    gives_usage: bool = True


class Simulation:
    """One run of the scheduler over simulated servers."""

    def __init__(self, setup: Setup, fleet: SimulatedFleet, seed: int = 0) -> None:
        self._proxy = proxy = VirtualProxy(
            setup.rules, setup.config, seed, self._stop_at_policy_error
        )
        self.clock, self.scheduler = proxy.clock, proxy.scheduler
        self.servers: dict[Backend, VirtualServer] = {}
        self._error_shares: dict[Backend, float] = {}
        self._setup, self._fleet = setup, fleet
        for _ in range(fleet.num_backends):
            self._new_server()
        proxy.configure(setup.rules, self.servers)
        self._state = SimulationState(
            self.clock,
            setup,
            proxy.shared,
            self.servers,
            self._error_shares,
            Random(seed),
            fleet.tokens_per_event,
            fleet.gives_usage,
        )
        self._scrape_interval_s = setup.config.health.metrics_interval_s
        self._records: dict[int, Record] = {}
        self._followers: defaultdict[int | None, list[int]] = defaultdict(list)

    @property
    def has_ended(self) -> bool:
        return len(self._records) == len(self._jobs)

    def add_backend(self) -> None:
        """Puts a backend with a cold cache into service."""
        backend = self._new_server()
        backend.slow_start = self.clock.now, self._setup.config.health.ramp_s
        self._proxy.configure(self._setup.rules, self.servers)

    def remove_backend(self, backend: Backend) -> None:
        backend.is_up = False
        del self.servers[backend]
        self._proxy.configure(self._setup.rules, self.servers)

    def run(self, jobs: Sequence[Job]) -> list[Record]:
        """Runs the jobs, and returns one record for each, in the same order."""
        self._start(jobs)
        self.clock.run()
        return [self._records[index] for index in range(len(jobs))]

    def keeps_good(self, jobs: Sequence[Job], num_unscored: int, good_pct: float) -> bool:
        """Whether that share of all but the first jobs is good. It stops once too many are not."""
        self._start(jobs)
        allowed = (len(jobs) - num_unscored) * (1 - good_pct / 100)
        while not self.has_ended:
            self.clock.run_until(self.clock.now + _CHECK_INTERVAL_S)
            scored = (record for index, record in self._records.items() if index >= num_unscored)
            if (
                sum(not each.good and grade_of(each) is not Grade.CLIENT for each in scored)
                > allowed
            ):
                return False
        return True

    def _start(self, jobs: Sequence[Job]) -> None:
        self._jobs = jobs
        for index, job in enumerate(jobs):
            self._followers[job.follows].append(index)
        self._scrape()
        self._release_followers(None)

    def play(self, closed_loop: ClosedLoop) -> list[Record]:
        """Runs a closed loop, and returns its requests' records in the order of arrival."""
        jobs: list[Job] = []

        def send(job: Job, on_end: Callable[[Record], None]) -> None:
            def end(record: Record) -> None:
                self._records[index] = record
                on_end(record)

            index = len(jobs)
            jobs.append(job)
            self.clock.call_at(job.at_s, VirtualExchange(self._state, index, job, end).arrive)

        self._jobs = jobs
        closed_loop.start(send)
        self._scrape()
        self.clock.run()
        return sorted(self._records.values(), key=lambda record: record.arrived_s)

    def _new_server(self) -> Backend:
        fleet, number = self._fleet, len(self._error_shares)
        backend = _new_backend(number, self._setup, fleet.num_prefill)
        self.servers[backend] = VirtualServer(
            fleet.profiles[number % len(fleet.profiles)], self.clock
        )
        self._error_shares[backend] = fleet.error_shares[number % len(fleet.error_shares)]
        return backend

    def _take_record(self, index: int, record: Record) -> None:
        self._records[index] = record
        self._release_followers(index)

    def _release_followers(self, leader: int | None) -> None:
        for index in self._followers.pop(leader, ()):
            job = self._jobs[index]
            exchange = VirtualExchange(self._state, index, job, partial(self._take_record, index))
            self.clock.call_at(self.clock.now + job.at_s, exchange.arrive)

    def _stop_at_policy_error(self, name: str, error: Exception) -> None:
        """Stops the run, since a fallback policy's figures would pass for the failed one's."""

        def stop() -> None:
            raise LabError(f"the policy {name} failed: {describe(error)}")

        self.clock.call_at(self.clock.now, stop)  # so that it is raised outside the scheduler

    def _scrape(self) -> None:
        """Gives the scheduler each server's metrics, at intervals until the last job ends."""
        now = self.clock.now
        for backend, server in self.servers.items():
            backend.take_report(server.report(), now)
        self.scheduler.run_pass()
        if not self.has_ended:
            self.clock.call_at(now + self._scrape_interval_s, self._scrape)


def _new_backend(number: int, setup: Setup, num_prefill: int | None) -> Backend:
    backend = Backend(f"backend-{number}")
    if configured := setup.config.backends:
        settings = configured[number % len(configured)]
        backend.labels, backend.role = settings.labels, settings.role
        if settings.models and ANY_MODEL not in settings.models:
            backend.models = frozenset(settings.models)
    if num_prefill == 0:
        backend.role = "both"
    elif num_prefill:
        backend.role = "prefill" if number < num_prefill else "decode"
    return backend
