"""Runs a request on the backends that the scheduler gave it, and settles its leases."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

from aiohttp import web

from backends.connection import Connection
from backends.server import Server
from policies.scheduler.decode_lease import SplitLeases
from policies.scheduler.lease import Lease
from proxy.config.schema import Config
from proxy.ingress.intake import Intake
from proxy.ingress.routes import Api, Route
from proxy.lifecycle import errors
from proxy.lifecycle.errors import RequestError
from proxy.lifecycle.retries import Retries, is_from_handover
from proxy.lifecycle.timelines import start_call
from proxy.relay.client import Client
from proxy.relay.handshake import Handshake
from proxy.relay.headers import request_head
from proxy.relay.relay import Job, Relay
from proxy.relay.usage import note_whole_reply
from proxy.relay.whole_call import WholeCall
from proxy.replicas.messages import Owner
from proxy.server.service import Service
from tracing.otlp import Trace
from tracing.timeline import Answer, Timeline, UpstreamCall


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

    error: RequestError | None = None
    """How the last run ended, also if it was cancelled."""
    _relay_now: Relay | None = None
    _ended_between_events: bool = False
    _has_relayed: bool = False

    @property
    def is_between_events(self) -> bool:
        return self._relay_now.can_add_event if self._relay_now else self._ended_between_events

    async def run(self, leases: Lease | SplitLeases) -> None:
        self.error, self._has_relayed = errors.CLIENT_LEFT, False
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
            leg.error = self.error.code if self.error else None
            self._settle(lease)

    async def _relay(self, lease: Lease, body: bytes) -> None:
        if isinstance(connection := await self._connect(server := _server_of(lease)), RequestError):
            self.error = connection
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
            will_retry=lambda error: self.retries.avoid_after(error) is not None,
        )
        self._relay_now = relay = Relay(job, connection, self.client, self.service.clock)
        self._has_relayed = True
        try:
            await relay.run(self._head(server, body), body)
        finally:
            server.pool.put_back(connection)
            # Let go of the relay, which refers back to this and would keep the body in memory.
            self.error, self._relay_now = relay.error, None
            self._ended_between_events = relay.can_add_event

    def _settle(self, lease: Lease) -> None:
        """Health hears first, so that the freed place is not given to a backend just ejected."""
        server, answer = _server_of(lease), self.timeline.answer
        self.timeline.neighbours = server.batch.some_streams()
        if self.error is None:
            if self.route.operation:  # a frozen engine still tokenises
                server.health.request_succeeded()
            lease.finish(answer.prompt_tokens, answer.num_tokens)
            self._note_owner(server)
            if answer.prompt_tokens is None:
                self.service.sample_tokens(server, lease.request.model, self.intake.sample)
        elif self.error is not errors.CLIENT_LEFT:
            self._fail(lease, self.error)

    def _note_owner(self, server: Server) -> None:
        if self.route.api is Api.RESPONSES and (response_id := self.timeline.answer.id):
            self.service.note_owner(Owner(response_id, server.name, self.timeline.tenant))

    # The prefill of a split request.

    async def _prefill(self, lease: Lease, handshake: Handshake, call: WholeCall) -> bytes | None:
        """The body for the decoder."""
        leg = self._start_leg(lease)
        try:
            error = await self._call(_server_of(lease), handshake.prefill_body(), call)
        finally:
            leg.ended_at = self.service.clock()
        if error or not (body := handshake.decode_body(call.body)):
            self.error = error = error or errors.NO_HANDOVER
            leg.error = error.code
            self._fail(lease, error)
            return None
        leg.reply = Answer()
        note_whole_reply(leg.reply, bytes(call.body))
        lease.mark_first_token({})
        lease.finish(None, None)
        return body

    def _judge_handover(self, leases: SplitLeases) -> None:
        """A prefill is only as good as its hand-over, so one that always fails there is ejected."""
        health = _server_of(leases.prefill).health
        if self.error is None:
            health.request_succeeded()
            if handover := self.timeline.handover:
                leases.decode.note_engine_wait(handover.transfer_ms / 1000)
        elif self.error.is_fault and self._is_from_handover(leases.decode, self.error):
            health.request_faulted("a failed transfer")

    async def _release(self, decoder: Server, body: bytes) -> None:
        """Only a decoder can free a prefill's blocks before their lease runs out."""
        await self._call(decoder, body, WholeCall(), self.config.timeouts.connect_s)

    async def _call(
        self, server: Server, body: bytes, call: WholeCall, timeout_s: float | None = None
    ) -> RequestError | None:
        if isinstance(connection := await self._connect(server), RequestError):
            return connection
        try:
            timeout_s = timeout_s or self.config.timeouts.first_byte_s
            return await call.run(connection, self._head(server, body), body, timeout_s)
        finally:
            server.pool.put_back(connection)

    # What all legs share.

    def _start_leg(self, lease: Lease) -> UpstreamCall:
        self.retries.note_leg(server := _server_of(lease), lease.request)
        host, port = server.address.host, server.address.port
        return start_call(lease, self.timeline, host, port, self.service.clock())

    async def _connect(self, server: Server) -> Connection | RequestError:
        try:
            # After a failure, the rest of a pool may be just as stale.
            connection = server.pool.reuse() if len(self.timeline.attempts) == 1 else None
            return connection or await server.pool.connect(self.config.timeouts.connect_s)
        except OSError as error:
            if isinstance(error, ConnectionRefusedError):
                server.health.mark_down("it refused a connection")
            return errors.from_connect_error(error)

    def _head(self, server: Server, body: bytes) -> bytes:
        own = {"x-request-id": self.timeline.request_id}
        if traceparent := self.service.recorder.tracer.traceparent(self.trace):
            own["traceparent"] = traceparent
        return request_head(self.http, server, len(body), own, bool(self.config.tenants))

    def _fail(self, lease: Lease, error: RequestError) -> None:
        if error.is_fault and not self._is_from_handover(lease, error):
            _server_of(lease).health.request_faulted(error.code)
        lease.fail()

    def _is_from_handover(self, lease: Lease, error: RequestError) -> bool:
        return not self.client.has_begun and is_from_handover(error, lease.request)


def _server_of(lease: Lease) -> Server:
    return cast(Server, lease.backend)
