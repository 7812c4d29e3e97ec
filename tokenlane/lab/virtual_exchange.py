"""Does for a simulated request what the proxy does for a real one."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from backends.engine.sequence import Sequence
from backends.simulated.tokenizer import ByteTokenizer
from backends.simulated.virtual_time import VirtualClock, VirtualServer
from policies.api.policy import Refusal
from policies.api.request import Request, Tenant
from policies.scheduler.accounts import Reservation
from policies.scheduler.backend import Backend
from policies.scheduler.decode_lease import DecodeLease, SplitLeases
from policies.scheduler.queue import Ticket
from policies.scheduler.scheduler import Scheduler
from proxy.ingress.prompt_key import read_prompt
from proxy.ingress.routes import CHAT
from proxy.ingress.tenants import Tenants
from proxy.lifecycle import errors
from proxy.lifecycle.errors import RequestError
from proxy.lifecycle.timelines import note_decision, start_call, used_tokens
from tokenlane.lab.jobs import Job
from tracing.records import Record, record_of
from tracing.timeline import Answer, Attempt, UpstreamCall

_TOO_LONG = errors.bad_request("prompt_too_long", "The request does not fit the cache.")


class World(NamedTuple):
    clock: VirtualClock
    scheduler: Scheduler
    servers: Mapping[Backend, VirtualServer]
    tenants: Tenants
    tokens_per_event: int


class VirtualExchange:
    def __init__(
        self, world: World, index: int, job: Job, on_end: Callable[[Record], None]
    ) -> None:
        self._world = world
        self._clock = world.clock
        self._index = index
        self._job = job
        self._on_end = on_end
        self._num_tokens = 0

    def arrive(self) -> None:
        """With no max_tokens, so that no policy can know how long the answer will be."""
        job, now, scheduler = self._job, self._clock.now, self._world.scheduler
        prompt, _ = read_prompt({"messages": job.messages()})
        request = Request(
            route=CHAT.path,
            arrived_at=now,
            prompt=prompt,
            streamed=job.streamed,
            tenant=self._world.tenants.by_name.get(job.tenant) or Tenant(job.tenant or None),
            may_split=True,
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
        timeline.attempts.append(Attempt(timeline.arrived_at))
        note_decision(timeline, ticket, now)
        self._request, decision = ticket.request, ticket.decision
        timeline.prefix = job.prefix
        assert decision is not None
        if isinstance(decision, Refusal):
            self._end(errors.from_refusal(decision))
            return
        leases = list(decision) if isinstance(decision, SplitLeases) else [decision]
        call, self._lease = start_call(leases[0], timeline, "", 0, now), leases[-1]
        servers = [self._world.servers[lease.backend] for lease in leases]
        if job.prompt_tokens + job.output_tokens > min(s.profile.max_model_len for s in servers):
            self._end(_TOO_LONG)
            for lease in leases:
                self._clock.call_at(now, lease.fail)
        elif isinstance(decision, SplitLeases):
            self._prefill(decision, call)
        else:
            servers[0].submit(self._new_answer())

    def _prefill(self, leases: SplitLeases, call: UpstreamCall) -> None:
        prefiller, decoder = (self._world.servers[lease.backend] for lease in leases)

        def hand_over() -> None:
            del prefilled.on_token  # the same kind of cycle
            call.ended_at = now = self._clock.now
            engine_ms = _engine_ms(prefilled, call, now)
            call.reply = Answer(cached_tokens=prefilled.num_cached, engine_ms=engine_ms)
            leases.prefill.mark_first_token({})
            leases.prefill.finish(None, None)
            leases.decode.hand_over()
            start_call(leases.decode, self._timeline, "", 0, now)
            decoder.take_over(self._new_answer(), prefiller, prefilled)

        prefilled = Sequence(ByteTokenizer().encode(self._job.text()), 1, keeps_blocks=True)
        prefilled.on_token = lambda _: self._clock.call_at(self._clock.now, hand_over)
        prefiller.submit(prefilled)

    def _new_answer(self) -> Sequence:
        tokens = ByteTokenizer().encode(self._job.text())
        self._sequence = Sequence(tokens, self._job.output_tokens, on_token=self._on_token)
        return self._sequence

    def _on_token(self, _: int) -> None:
        timeline, answer, made_before = self._timeline, self._timeline.answer, self._num_tokens
        self._num_tokens += 1
        is_last = self._num_tokens == self._job.output_tokens
        is_sent = is_last or not made_before % self._world.tokens_per_event
        if is_sent and self._job.streamed:
            answer.note_token(0, self._clock.now)
            if not made_before:
                self._lease.mark_first_token(answer.token_times)
        if not is_last:
            return
        sequence, call = self._sequence, timeline.attempts[0].calls[-1]
        del self._sequence
        sequence.on_room = None
        answer.output_tokens, answer.cached_tokens = self._num_tokens, sequence.num_cached
        answer.engine_ms = _engine_ms(sequence, call, self._clock.now)
        self._end(None)
        if isinstance(self._lease, DecodeLease) and timeline.handover:
            self._lease.note_engine_wait(timeline.handover.transfer_ms / 1000)
        self._lease.finish(answer.prompt_tokens, answer.output_tokens)

    def _end(self, error: RequestError | None) -> None:
        timeline = self._timeline
        timeline.ended_at, timeline.status = self._clock.now, error.status if error else 200
        if error:
            timeline.outcome, timeline.error = error.outcome, error.code
        if call := timeline.last_call:
            call.ended_at, call.error = timeline.ended_at, timeline.error
        if self._reservation:
            self._reservation.settle(used_tokens(timeline, self._request))
        self._on_end(record_of(timeline, 0.0))


def _engine_ms(sequence: Sequence, call: UpstreamCall, now: float) -> dict[str, float]:
    assert sequence.started_at is not None and sequence.first_token_at is not None
    phases_s = {
        "queue": sequence.started_at - call.dispatched_at,
        "prefill": sequence.first_token_at - sequence.started_at,
        "decode": now - sequence.first_token_at,
    }
    if sequence.receiving_since is not None:
        phases_s["transfer"] = sequence.started_at - sequence.receiving_since
    return {phase: duration_s * 1000 for phase, duration_s in phases_s.items()}
