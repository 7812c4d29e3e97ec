"""Drives one request's lifecycle on the virtual clock, against simulated servers."""

from collections.abc import Callable, Mapping
from functools import partial
from random import Random
from typing import NamedTuple

import msgspec
from msgspec.structs import replace
from multidict import CIMultiDict

from backends.engine.sequence import Sequence
from backends.simulated.tokenizer import ByteTokenizer
from backends.simulated.virtual_time import VirtualClock, VirtualServer
from policies.api import Request, Tenant
from policies.scheduler.backend import Backend
from proxy.config.setup import Setup
from proxy.ingress.inspection import BodyOptions, Inspection, inspect
from proxy.ingress.model_names import resolved
from proxy.lifecycle.attempts import Shared
from proxy.lifecycle.lifecycle import Call, Lifecycle, Step
from proxy.protocol import errors
from proxy.protocol.errors import RequestError
from proxy.protocol.routes import CHAT
from tokenlane.lab.jobs import Job
from tracing.figures import whole_record_of
from tracing.records import Record
from tracing.timeline import Answer, UpstreamCall

_TOO_LONG = errors.bad_request("prompt_too_long", "The request does not fit the cache.")


class SimulationState(NamedTuple):
    """What all the requests of a simulation share."""

    clock: VirtualClock
    setup: Setup
    shared: Shared
    servers: Mapping[Backend, VirtualServer]
    error_shares: Mapping[Backend, float]
    rng: Random
    tokens_per_event: int
    gives_usage: bool


class VirtualExchange:
    """One simulated request. It takes the place of the proxy's `Exchange` and its relay."""

    def __init__(
        self, state: SimulationState, index: int, job: Job, on_end: Callable[[Record], None]
    ) -> None:
        self._state = state
        self._clock = state.clock
        self._index = index
        self._job = job
        self._on_end = on_end
        self._num_tokens = 0
        self._prefilled: tuple[VirtualServer, Sequence] | None = None

    def arrive(self) -> None:
        self._timeline = self._job.timeline(self._index, self._clock.now)
        wake = partial(self._advance, None)
        self._lifecycle = Lifecycle(self._state.shared, self._timeline, wake)
        self._take(self._lifecycle.begin(self._request()))

    def _request(self) -> Request:
        """Reads the job with the proxy's own ingress code.

        The body has no max_tokens, which would tell the scheduler the answer's length.
        """
        job, setup = self._job, self._state.setup
        tenant = setup.tenants.by_name.get(job.tenant) or Tenant(job.tenant or None)
        body = {"model": job.model, "messages": job.messages(), "stream": job.streamed}
        salt_secret, fields = setup.tenants.cache_salt(tenant), setup.rules.body_fields
        options = BodyOptions(CHAT, self._clock.now, salt_secret, fields=fields)
        inspection = inspect(msgspec.json.encode(body | dict(job.fields)), options)
        assert isinstance(inspection, Inspection)
        headers = CIMultiDict(job.all_headers)
        request = replace(inspection.request, id=str(self._index), headers=headers, tenant=tenant)
        return resolved(request, setup.rules)

    def _advance(self, result: RequestError | None) -> None:
        self._take(self._lifecycle.advance(result))

    def _take(self, step: Step | None) -> None:
        if step is None:
            self._end()
        elif isinstance(step, Call):
            self._call(step)

    def _call(self, call: Call) -> None:
        job, state, backend = self._job, self._state, call.lease.backend
        server, error = state.servers[backend], None
        profiles = [state.servers[each].profile for each in (backend, call.decoder or backend)]
        if job.prompt_tokens + job.output_tokens > min(each.max_model_len for each in profiles):
            error = _TOO_LONG
        elif (share := state.error_shares[backend]) and state.rng.random() < share:
            error = errors.from_backend_status(503)
        if error:
            self._clock.call_at(self._clock.now, partial(self._advance, error))
        elif call.decoder:
            self._prefill(server, call.record)
        elif self._prefilled and call.lease.request.stage == "decode":
            server.take_over(self._new_answer(call.record), *self._prefilled)
            self._prefilled = None
        else:
            server.submit(self._new_answer(call.record))

    def _prefill(self, server: VirtualServer, record: UpstreamCall) -> None:
        def reply() -> None:
            del sequence.on_token  # the cycle would keep the prompt in memory
            engine_ms = _engine_ms(sequence, record, self._clock.now)
            record.reply = Answer(cached_tokens=sequence.num_cached, engine_ms=engine_ms)
            self._advance(None)

        sequence = Sequence(ByteTokenizer().encode(self._job.text()), 1, keeps_blocks=True)
        sequence.on_token = lambda _: self._clock.call_at(self._clock.now, reply)
        self._prefilled = server, sequence
        server.submit(sequence)

    def _new_answer(self, record: UpstreamCall) -> Sequence:
        tokens, self._record = ByteTokenizer().encode(self._job.text()), record
        self._sequence = Sequence(tokens, self._job.output_tokens, on_token=self._on_token)
        return self._sequence

    def _on_token(self, _: int) -> None:
        answer, made_before = self._timeline.answer, self._num_tokens
        self._num_tokens += 1
        is_last = self._num_tokens == self._job.output_tokens
        is_sent = is_last or not made_before % self._state.tokens_per_event
        if is_sent and self._job.streamed:
            answer.note_token(0, self._clock.now)
            if not made_before:
                self._lifecycle.note_first_token()
        if not is_last:
            return
        sequence = self._sequence
        del self._sequence
        sequence.on_room = None
        if self._state.gives_usage or not self._job.streamed:
            answer.prompt_tokens, answer.output_tokens = self._job.prompt_tokens, self._num_tokens
        if self._state.gives_usage:
            answer.cached_tokens = sequence.num_cached
        answer.engine_ms = _engine_ms(sequence, self._record, self._clock.now)
        self._advance(None)

    def _end(self) -> None:
        lifecycle, timeline = self._lifecycle, self._timeline
        del self._lifecycle  # it refers back to this object
        lifecycle.end(lifecycle.error, None if lifecycle.error else 200)
        if self._prefilled:  # no decoder took it over
            self._prefilled[0].end_lease(self._prefilled[1])
        # The job knows its real length and its pieces, which a replay of the record needs.
        timeline.prefix, timeline.answer.prompt_tokens = self._job.prefix, self._job.prompt_tokens
        self._on_end(whole_record_of(timeline, 0.0))


def _engine_ms(sequence: Sequence, call: UpstreamCall, now: float) -> dict[str, float]:
    """The times that an engine would report for the request's phases."""
    assert sequence.started_at is not None and sequence.first_token_at is not None
    phases_s = {
        "queue": sequence.started_at - call.dispatched_at,
        "prefill": sequence.first_token_at - sequence.started_at,
        "decode": now - sequence.first_token_at,
    }
    if sequence.receiving_since is not None:
        phases_s["transfer"] = sequence.started_at - sequence.receiving_since
    return {phase: duration_s * 1000 for phase, duration_s in phases_s.items()}
