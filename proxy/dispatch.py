"""Runs a request on the backends that the scheduler gave it, and settles its leases."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

from aiohttp import web

from backends.connection import Connection
from backends.server import Server
from policies.decode_lease import SplitLeases
from policies.lease import Lease
from proxy import problems
from proxy.client import Client
from proxy.config import Config
from proxy.handshake import Handshake
from proxy.headers import request_head
from proxy.intake import Intake
from proxy.problems import Problem
from proxy.relay import Job, Relay
from proxy.replicas.messages import Owner
from proxy.retries import Retries, is_from_handover
from proxy.routes import Api, Route
from proxy.service import Service
from proxy.timelines import start_leg
from proxy.usage import note_whole_reply
from proxy.whole_call import WholeCall
from tracing.otlp import Trace
from tracing.timeline import Answer, Leg, Timeline


@dataclass(slots=True)
class Dispatch:
    service: Service
    config: Config
    http: web.BaseRequest
    client: Client
    route: Route
    intake: Intake
    timeline: Timeline
    trace: Trace
    retries: Retries
    reply_headers: Callable[[], dict[str, str]]

    problem: Problem | None = None
    """How the last run ended, also if it was cancelled."""
    _relay_now: Relay | None = None
    _ended_between_events: bool = False
    _has_relayed: bool = False

    @property
    def is_between_events(self) -> bool:
        return self._relay_now.can_add_event if self._relay_now else self._ended_between_events

    async def run(self, leases: Lease | SplitLeases) -> None:
        self.problem, self._has_relayed = problems.CLIENT_LEFT, False
        if isinstance(leases, Lease):
            await self._answer(leases, self.intake.body)
            return
        handshake, call = Handshake(self.intake.body), WholeCall()
        try:
            if body := await self._prefill(leases.prefill, handshake, call):
                leases.decode.hand_over()
                await self._answer(leases.decode, body)
                self._judge_handover(leases)
        except asyncio.CancelledError:
            if not self._has_relayed and (body := handshake.release_body(call.body)):
                self.service.in_background(self._release(_server_of(leases.decode), body))
            raise

    # The leg that answers.

    async def _answer(self, lease: Lease, body: bytes) -> None:
        leg = self._start_leg(lease)
        try:
            await self._relay(lease, body)
        finally:
            leg.ended_at = self.service.clock()
            leg.error = self.problem.code if self.problem else None
            self._settle(lease)

    async def _relay(self, lease: Lease, body: bytes) -> None:
        if isinstance(connection := await self._connect(server := _server_of(lease)), Problem):
            self.problem = connection
            return

        def on_first_token() -> None:
            lease.mark_first_token(self.timeline.answer.token_times)
            self._note_owner(server)

        job = Job(
            self.route,
            self.timeline,
            self.config.timeouts,
            self.reply_headers(),
            self.intake.hides_usage,
            on_first_token,
            will_retry=lambda problem: self.retries.avoid_after(problem) is not None,
        )
        self._relay_now = relay = Relay(job, connection, self.client, self.service.clock)
        self._has_relayed = True
        try:
            await relay.run(self._head(server, body), body)
        finally:
            server.pool.put_back(connection)
            # Let go of the relay, which refers back to this and would keep the body in memory.
            self.problem, self._relay_now = relay.problem, None
            self._ended_between_events = relay.can_add_event

    def _settle(self, lease: Lease) -> None:
        """Health hears first, so that the freed place is not given to a backend just ejected."""
        server, answer = _server_of(lease), self.timeline.answer
        self.timeline.neighbours = server.activity.some_streams()
        if self.problem is None:
            if self.route.operation:  # a frozen engine still tokenises
                server.health.request_succeeded()
            lease.finish(answer.prompt_tokens, answer.num_tokens)
            self._note_owner(server)
            if answer.prompt_tokens is None:
                self.service.sample_tokens(server, lease.request.model, self.intake.sample)
        elif self.problem is not problems.CLIENT_LEFT:
            self._fail(lease, self.problem)

    def _note_owner(self, server: Server) -> None:
        if self.route.api is Api.RESPONSES and (response_id := self.timeline.answer.id):
            self.service.note_owner(Owner(response_id, server.name, self.timeline.tenant))

    # The prefill of a split request.

    async def _prefill(self, lease: Lease, handshake: Handshake, call: WholeCall) -> bytes | None:
        """The body for the decoder."""
        leg = self._start_leg(lease)
        try:
            problem = await self._call(_server_of(lease), handshake.prefill_body(), call)
        finally:
            leg.ended_at = self.service.clock()
        if problem or not (body := handshake.decode_body(call.body)):
            self.problem = problem = problem or problems.NO_HANDOVER
            leg.error = problem.code
            self._fail(lease, problem)
            return None
        leg.reply = Answer()
        note_whole_reply(leg.reply, bytes(call.body))
        lease.mark_first_token({})
        lease.finish(None, None)
        return body

    def _judge_handover(self, leases: SplitLeases) -> None:
        """A prefill is only as good as its hand-over, so one that always fails there is ejected."""
        health = _server_of(leases.prefill).health
        if self.problem is None:
            health.request_succeeded()
            if handover := self.timeline.handover:
                leases.decode.note_engine_wait(handover.transfer_ms / 1000)
        elif self.problem.is_fault and self._is_from_handover(leases.decode, self.problem):
            health.request_faulted("a failed transfer")

    async def _release(self, decoder: Server, body: bytes) -> None:
        """Only a decoder can free a prefill's blocks before their lease runs out."""
        await self._call(decoder, body, WholeCall(), self.config.timeouts.connect_s)

    async def _call(
        self, server: Server, body: bytes, call: WholeCall, timeout_s: float | None = None
    ) -> Problem | None:
        if isinstance(connection := await self._connect(server), Problem):
            return connection
        try:
            timeout_s = timeout_s or self.config.timeouts.first_byte_s
            return await call.run(connection, self._head(server, body), body, timeout_s)
        finally:
            server.pool.put_back(connection)

    # What all legs share.

    def _start_leg(self, lease: Lease) -> Leg:
        self.retries.note_leg(server := _server_of(lease), lease.request)
        host, port = server.address.host, server.address.port
        return start_leg(lease, self.timeline, host, port, self.service.clock())

    async def _connect(self, server: Server) -> Connection | Problem:
        try:
            # After a failure, the rest of a pool may be just as stale.
            connection = server.pool.reuse() if len(self.timeline.attempts) == 1 else None
            return connection or await server.pool.connect(self.config.timeouts.connect_s)
        except OSError as error:
            if isinstance(error, ConnectionRefusedError):
                server.health.mark_down("it refused a connection")
            return problems.from_connect_error(error)

    def _head(self, server: Server, body: bytes) -> bytes:
        own = {"x-request-id": self.timeline.request_id}
        if traceparent := self.service.recorder.tracer.traceparent(self.trace):
            own["traceparent"] = traceparent
        return request_head(self.http, server, len(body), own, bool(self.config.tenants))

    def _fail(self, lease: Lease, problem: Problem) -> None:
        if problem.is_fault and not self._is_from_handover(lease, problem):
            _server_of(lease).health.request_faulted(problem.code)
        lease.fail()

    def _is_from_handover(self, lease: Lease, problem: Problem) -> bool:
        return not self.client.has_begun and is_from_handover(problem, lease.request)


def _server_of(lease: Lease) -> Server:
    return cast(Server, lease.backend)
