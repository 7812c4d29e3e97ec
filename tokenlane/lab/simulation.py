"""Runs the proxy's own scheduler and policies over simulated servers, on a virtual clock."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import cycle, islice
from random import Random
from typing import NamedTuple

from backends.engine.sequence import Sequence as EngineSequence
from backends.simulated.profile import Profile
from backends.simulated.tokenizer import ByteTokenizer
from backends.simulated.virtual_time import VirtualClock, VirtualServer
from policies.accounts import Reservation
from policies.backend import Backend
from policies.base import Refusal
from policies.lease import Lease
from policies.request import Request, Tenant
from policies.scheduler import Scheduler
from policies.waiting import Ticket
from proxy import problems
from proxy.plugins import describe
from proxy.problems import Problem
from proxy.prompt_key import read_prompt
from proxy.routes import CHAT
from proxy.setup import Setup
from proxy.timelines import leg_of, note_class, used_tokens
from tokenlane.lab.jobs import Job, LabError
from tracing.records import Record, record_of
from tracing.timeline import Attempt

_TOO_LONG = problems.bad_request("prompt_too_long", "The request does not fit the cache.")


class Fleet(NamedTuple):
    num_replicas: int
    profiles: Sequence[Profile] = (Profile(),)
    """Dealt to the replicas in turn, as are the labels of the config's backends."""
    tokens_per_event: int = 1


class Simulation:
    def __init__(self, setup: Setup, fleet: Fleet, seed: int = 0) -> None:
        self.fleet = fleet
        self.tenants = setup.tenants
        self.clock = VirtualClock()
        self.scheduler = Scheduler(
            setup.rules,
            clock=lambda: self.clock.now,
            rng=Random(seed),
            set_alarm=self._set_alarm,
            on_policy_error=_stop_at_policy_error,
        )
        self.servers: dict[Backend, VirtualServer] = {}
        labels: list[Mapping[str, str]] = [backend.labels for backend in setup.config.backends]
        dealt = zip(cycle(fleet.profiles), cycle(labels or [{}]))
        for number, (profile, its_labels) in enumerate(islice(dealt, fleet.num_replicas)):
            backend = Backend(f"replica-{number}", its_labels)
            backend.is_up = True
            self.servers[backend] = VirtualServer(profile, self.clock)
        self.scheduler.configure(setup.rules, self.servers)
        self._scrape_interval_s = setup.config.health.metrics_interval_s
        self._alarm_at: float | None = None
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

    def take_record(self, index: int, record: Record) -> None:
        self._records[index] = record
        self._release_followers(index)

    def _release_followers(self, leader: int | None) -> None:
        for index in self._followers.pop(leader, ()):
            job = self._jobs[index]
            self.clock.call_at(self.clock.now + job.at_s, _Exchange(self, index, job).arrive)

    def _scrape(self) -> None:
        now = self.clock.now
        for backend, server in self.servers.items():
            backend.take_report(server.report(), now)
        self.scheduler.run_pass()
        if len(self._records) < len(self._jobs):
            self.clock.call_at(now + self._scrape_interval_s, self._scrape)

    def _set_alarm(self, when: float) -> None:
        def ring() -> None:
            if self._alarm_at == when:
                self.scheduler.on_alarm()

        self._alarm_at = when
        self.clock.call_at(when, ring)


class _Exchange:
    """Does for a simulated request what the proxy does for a real one."""

    def __init__(self, simulation: Simulation, index: int, job: Job) -> None:
        self._simulation = simulation
        self._clock = simulation.clock
        self._index = index
        self._job = job
        self._num_tokens = 0

    def arrive(self) -> None:
        """With no max_tokens, so that no policy can know how long the answer will be."""
        job, now, scheduler = self._job, self._clock.now, self._simulation.scheduler
        prompt, _ = read_prompt({"messages": [{"role": "user", "content": job.text()}]})
        tenant = self._simulation.tenants.by_name.get(job.tenant) or Tenant(job.tenant or None)
        request = Request(
            route=CHAT.path, arrived_at=now, prompt=prompt, streamed=job.streamed, tenant=tenant
        )
        self._timeline = job.timeline(self._index, now)
        self._timeline.answer.prompt_tokens = job.prompt_tokens
        self._ticket = Ticket(scheduler.classify(request), self._on_decision)
        reserved = scheduler.reserve(self._ticket.request)
        self._reservation = reserved if isinstance(reserved, Reservation) else None
        if isinstance(reserved, Refusal):
            self._ticket.decision = reserved
            self._on_decision()
        else:
            scheduler.submit(self._ticket)

    def _on_decision(self) -> None:
        job, timeline, ticket, now = self._job, self._timeline, self._ticket, self._clock.now
        del self._ticket  # it refers back to this, and a cycle would keep the prompt in memory
        timeline.attempts.append(Attempt(timeline.arrived_at, now, ticket.held_by))
        note_class(timeline, ticket.request)
        self._request = ticket.request
        timeline.prefix = job.prefix
        if isinstance(ticket.decision, Refusal):
            self._end(problems.from_refusal(ticket.decision))
            return
        assert isinstance(ticket.decision, Lease)
        self._lease = lease = ticket.decision
        timeline.attempts[0].legs.append(leg_of(lease, timeline, "", 0, now))
        server = self._simulation.servers[lease.backend]
        if job.prompt_tokens + job.output_tokens > server.profile.max_model_len:
            self._end(_TOO_LONG)
            self._clock.call_at(now, lease.fail)
            return
        tokens = ByteTokenizer().encode(job.text())
        self._sequence = EngineSequence(tokens, job.output_tokens, on_token=self._on_token)
        server.submit(self._sequence)

    def _on_token(self, _: int) -> None:
        answer, made_before = self._timeline.answer, self._num_tokens
        self._num_tokens += 1
        is_last = self._num_tokens == self._job.output_tokens
        is_sent = is_last or not made_before % self._simulation.fleet.tokens_per_event
        if is_sent and self._job.streamed:
            answer.note_token(0, self._clock.now)
            if not made_before:
                self._lease.mark_first_token(answer.token_times)
        if is_last:
            self._note_usage()
            self._end(None)
            self._lease.finish(answer.prompt_tokens, answer.output_tokens)

    def _note_usage(self) -> None:
        timeline, sequence, now = self._timeline, self._sequence, self._clock.now
        del self._sequence
        assert sequence.started_at is not None and sequence.first_token_at is not None
        answer = timeline.answer
        answer.output_tokens, answer.cached_tokens = self._num_tokens, sequence.num_cached
        answer.engine_ms = {
            "queue": (sequence.started_at - timeline.attempts[0].decided_at) * 1000,
            "prefill": (sequence.first_token_at - sequence.started_at) * 1000,
            "decode": (now - sequence.first_token_at) * 1000,
        }

    def _end(self, problem: Problem | None) -> None:
        timeline = self._timeline
        timeline.ended_at, timeline.status = self._clock.now, problem.status if problem else 200
        if problem:
            timeline.outcome, timeline.error = problem.outcome, problem.code
        if leg := timeline.last_leg:
            leg.ended_at, leg.error = timeline.ended_at, timeline.error
        if self._reservation:
            self._reservation.settle(used_tokens(timeline, self._request))
        self._simulation.take_record(self._index, record_of(timeline, 0.0))


def _stop_at_policy_error(name: str, error: Exception) -> None:
    """The proxy would fall back on another policy, and the figures would be that one's."""
    raise LabError(f"the policy {name} failed: {describe(error)}")
