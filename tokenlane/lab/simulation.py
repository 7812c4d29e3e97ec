"""Runs the proxy's own scheduler and policies over simulated servers, on a virtual clock."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice
from random import Random
from typing import NamedTuple

from backends.engine.sequence import Sequence as EngineSequence
from backends.simulated.profile import Profile
from backends.simulated.tokenizer import ByteTokenizer
from backends.simulated.virtual_time import VirtualClock, VirtualServer
from policies.backend import Backend
from policies.lease import Lease
from policies.request import Request
from policies.scheduler import Scheduler
from policies.waiting import Ticket
from proxy import problems
from proxy.plugins import describe
from proxy.problems import Problem
from proxy.prompt_key import read_prompt
from proxy.routes import CHAT
from proxy.setup import Setup
from proxy.timelines import leg_of, note_class
from tokenlane.lab.jobs import Job, LabError
from tracing.records import Record, record_of
from tracing.timeline import Attempt, Timeline

_TOO_LONG = problems.bad_request("prompt_too_long", "The request does not fit the cache.")


class Fleet(NamedTuple):
    num_replicas: int
    profiles: Sequence[Profile] = (Profile(),)
    """Dealt to the replicas in turn."""
    tokens_per_event: int = 1


class Simulation:
    def __init__(self, setup: Setup, fleet: Fleet, seed: int = 0) -> None:
        self._config = setup.config
        self._tokens_per_event = fleet.tokens_per_event
        self.clock = VirtualClock()
        self.scheduler = Scheduler(
            setup.rules,
            clock=lambda: self.clock.now,
            rng=Random(seed),
            set_alarm=self._set_alarm,
            on_policy_error=_stop_at_policy_error,
        )
        self.servers: dict[Backend, VirtualServer] = {}
        labels: list[Mapping[str, str]] = [backend.labels for backend in self._config.backends]
        dealt = zip(cycle(fleet.profiles), cycle(labels or [{}]))
        for number, (profile, its_labels) in enumerate(islice(dealt, fleet.num_replicas)):
            backend = Backend(f"replica-{number}", its_labels)
            backend.is_up = True
            self.servers[backend] = VirtualServer(profile, self.clock)
        self.scheduler.configure(setup.rules, self.servers)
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

    def _release_followers(self, leader: int | None) -> None:
        for index in self._followers.pop(leader, ()):
            self.clock.call_at(
                self.clock.now + self._jobs[index].at_s, partial(self._arrive, index)
            )

    def _arrive(self, index: int) -> None:
        """With no max_tokens, so that no policy can know how long the answer will be."""
        job, now = self._jobs[index], self.clock.now
        text = job.text()
        prompt, _ = read_prompt({"messages": [{"role": "user", "content": text}]})
        request = Request(route=CHAT.path, arrived_at=now, prompt=prompt, streamed=job.streamed)
        timeline = Timeline(
            request_id=str(index),
            method="POST",
            route=CHAT.path,
            operation=CHAT.operation,
            arrived_at=now,
            arrived_unix_ns=0,
            streamed=job.streamed,
        )
        timeline.answer.prompt_tokens = job.prompt_tokens
        ticket = Ticket(
            self.scheduler.classify(request), lambda: self._send(index, ticket, timeline, text)
        )
        self.scheduler.submit(ticket)

    def _send(self, index: int, ticket: Ticket, timeline: Timeline, text: str) -> None:
        job, lease = self._jobs[index], ticket.decision
        assert lease
        timeline.attempts.append(Attempt(timeline.arrived_at, self.clock.now, ticket.held_by))
        note_class(timeline, ticket.request)
        if not isinstance(lease, Lease):
            self._end(index, timeline, problems.from_refusal(lease))
            return
        timeline.attempts[0].legs.append(leg_of(lease, timeline, "", 0, self.clock.now))
        server = self.servers[lease.backend]
        if job.prompt_tokens + job.output_tokens > server.profile.max_model_len:
            lease.fail()
            self._end(index, timeline, _TOO_LONG)
            return
        sequence = EngineSequence(ByteTokenizer().encode(text), job.output_tokens)
        stream = _Stream(self, index, job, timeline, lease, sequence, self._tokens_per_event)
        sequence.on_token = stream.on_token
        server.submit(sequence)

    def _end(self, index: int, timeline: Timeline, problem: Problem | None = None) -> None:
        timeline.ended_at, timeline.status = self.clock.now, problem.status if problem else 200
        if problem:
            timeline.outcome, timeline.error = problem.outcome, problem.code
        if leg := timeline.last_leg:
            leg.ended_at, leg.error = timeline.ended_at, timeline.error
        self._records[index] = record_of(timeline, 0.0)
        self._release_followers(index)

    def _scrape(self) -> None:
        for backend, server in self.servers.items():
            backend.take_report(server.report(), self.clock.now)
        self.scheduler.run_pass()
        if len(self._records) < len(self._jobs):
            self.clock.call_at(
                self.clock.now + self._config.health.metrics_interval_s, self._scrape
            )

    def _set_alarm(self, when: float) -> None:
        self._alarm_at = when
        self.clock.call_at(
            when, lambda: self.scheduler.on_alarm() if self._alarm_at == when else None
        )


@dataclass(slots=True)
class _Stream:
    """Does for a simulated answer what the relay does for a real one."""

    simulation: Simulation
    index: int
    job: Job
    timeline: Timeline
    lease: Lease
    sequence: EngineSequence
    tokens_per_event: int
    num_tokens: int = 0

    def on_token(self, _: int) -> None:
        self.num_tokens += 1
        is_last = self.num_tokens == self.job.output_tokens
        if self.job.streamed and (is_last or (self.num_tokens - 1) % self.tokens_per_event == 0):
            self.timeline.answer.note_token(0, self.simulation.clock.now)
            if self.num_tokens == 1:
                self.lease.mark_first_token(self.timeline.answer.token_times)
        if is_last:
            answer, sequence = self.timeline.answer, self.sequence
            answer.output_tokens, answer.cached_tokens = self.num_tokens, sequence.num_cached
            sequence.on_token = lambda _: None  # breaks the cycle that would keep its tokens alive
            self.simulation._end(self.index, self.timeline)
            self.lease.finish(answer.prompt_tokens, answer.output_tokens)


def _stop_at_policy_error(name: str, error: Exception) -> None:
    """The proxy would fall back on another policy, and the figures would be that one's."""
    raise LabError(f"the policy {name} failed: {describe(error)}")
