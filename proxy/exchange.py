"""A request's way: inspect, classify, admit, wait, route, relay, record."""

import asyncio
import logging
import re
import time
from typing import cast

from aiohttp import web
from msgspec.structs import replace

from backends.connection import Connection
from backends.server import Server
from policies.accounts import Reservation
from policies.base import Refusal
from policies.decode_lease import SplitLeases
from policies.lease import Lease
from policies.request import Request
from policies.waiting import Ticket
from proxy import problems
from proxy.budgets import Buffer
from proxy.client import Client
from proxy.handshake import Handshake
from proxy.headers import cors_headers, rate_limit_headers, reply_headers, request_head
from proxy.intake import Intake, take_in
from proxy.problems import Problem
from proxy.relay import Job, Relay
from proxy.replicas.messages import Owner
from proxy.retries import Retries, is_from_handover
from proxy.routes import Api, Route
from proxy.service import Service
from proxy.timelines import note_class, start_leg, used_tokens
from tracing.timeline import Answer, Attempt, Leg, Timeline

log = logging.getLogger("tokenlane")

_USABLE_REQUEST_ID = re.compile(r"[!-~]{1,200}")


class Exchange:
    """aiohttp cancels the handler when the client leaves, so every `await` here is an exit."""

    _intake: Intake
    _request: Request
    _retries: Retries

    def __init__(
        self, service: Service, http: web.BaseRequest, client: Client, route: Route
    ) -> None:
        self._service = service
        self._config = service.config
        self._http = http
        self._client = client
        self._route = route
        self._trace = service.recorder.begin(http.headers)
        request_id = http.headers.get("x-request-id", "")
        if not _USABLE_REQUEST_ID.fullmatch(request_id):
            request_id = f"{self._trace.span.span_id:016x}"
        self._timeline = Timeline(
            request_id=request_id,
            method=http.method,
            route=route.path,
            operation=route.operation,
            arrived_at=service.clock(),
            arrived_unix_ns=time.time_ns(),
        )
        self._problem: Problem | None = problems.CLIENT_LEFT  # stands if an `await` is cancelled
        self._relay_now: Relay | None = None
        self._ended_between_events = False
        self._buffer = Buffer(service.budgets)
        self._reservation: Reservation | None = None
        self._heartbeat: asyncio.TimerHandle | None = None
        self._more_headers = cors_headers(http, self._config.cors_origins)

    async def run(self) -> web.StreamResponse:
        cutoff = asyncio.timeout(None)
        try:
            async with cutoff:
                self._service.cutoffs.add(cutoff)
                await self._serve()
        except Exception:
            if not cutoff.expired():
                log.exception("request %s failed", self._timeline.request_id)
            self._problem = problems.SHUTDOWN if cutoff.expired() else problems.PROXY_ERROR
        finally:
            self._service.cutoffs.discard(cutoff)
            self._buffer.release()
            if self._heartbeat:
                self._heartbeat.cancel()
            self._record()
        return self._conclude()

    async def _serve(self) -> None:
        if problem := await self._admit():
            self._problem = problem
            return
        scheduler, intake = self._service.scheduler, self._intake
        if self._request.streamed and self._route.generates:
            self._schedule_heartbeat()
        self._retries = Retries(self._service, self._config.limits, self._client, intake.owner)
        avoid: frozenset[Server] | None = frozenset()
        while avoid is not None:
            self._problem, decided = problems.CLIENT_LEFT, asyncio.Event()
            ticket = Ticket(self._request, decided.set, avoid, intake.owner)
            scheduler.submit(ticket)
            try:
                await self._attempt(ticket, decided)
            finally:
                scheduler.close(ticket)
            if isinstance(ticket.decision, Refusal):
                break
            if (avoid := self._retries.avoid_after(self._problem)) is not None:
                self._service.budgets.retries_owed += isinstance(ticket.decision, Lease)
                self._request = replace(self._request, may_split=False)
        await self._flush()

    async def _admit(self) -> Problem | None:
        service, timeline = self._service, self._timeline
        if service.is_refusing:
            return problems.SHUTDOWN
        if isinstance(tenant := service.tenants.identify(self._http.headers), Problem):
            return tenant
        timeline.tenant = tenant.name
        intake = await take_in(service, self._http, self._route, tenant, timeline, self._buffer)
        if isinstance(intake, Problem):
            return intake
        self._intake, self._request = intake, service.scheduler.classify(intake.request)
        if service.replica:
            reserved = await service.replica.rates.reserve(self._request)
        else:
            reserved = service.scheduler.reserve(self._request)
        if reserved:
            account = service.scheduler.knowledge.accounts.of(self._request)
            self._more_headers |= rate_limit_headers(account)
            if isinstance(reserved, Refusal):
                note_class(timeline, self._request)
                return problems.from_refusal(reserved)
            self._reservation = reserved
        service.budgets.note_request(self._config.limits)
        return None

    async def _attempt(self, ticket: Ticket, decided: asyncio.Event) -> None:
        timeline, clock = self._timeline, self._service.clock
        attempt = Attempt(ticket.queued_at if timeline.attempts else timeline.arrived_at)
        timeline.attempts.append(attempt)
        timeline.answer = Answer()
        try:
            await decided.wait()
        finally:
            attempt.decided_at, attempt.held_by = clock(), ticket.held_by
            self._request = ticket.request  # a reload may have changed its class
            note_class(timeline, ticket.request)
        if isinstance(ticket.decision, Refusal):
            self._problem = problems.from_refusal(ticket.decision)
        elif isinstance(ticket.decision, SplitLeases):
            await self._run_split(ticket.decision)
        else:
            await self._run_leg(cast(Lease, ticket.decision), self._intake.body)

    async def _run_split(self, leases: SplitLeases) -> None:
        prefiller, leg = self._start_leg(leases.prefill)
        leg.reply, handshake = Answer(), Handshake(self._intake.body)
        try:
            result = await self._prefill(prefiller, handshake, leg.reply)
        finally:
            leg.ended_at = self._service.clock()
        if isinstance(result, Problem):
            self._problem, leg.error = result, result.code
            self._note_failure(prefiller, leases.prefill)
            return
        leases.prefill.mark_first_token({})
        leases.prefill.finish(None, None)
        leases.decode.hand_over()
        await self._run_leg(leases.decode, result)
        # A prefill is only as good as its hand-over, so one that always fails there is ejected.
        if self._problem is None:
            prefiller.health.request_succeeded()
            if handover := self._timeline.handover:
                leases.decode.note_engine_wait(handover.transfer_ms / 1000)
        elif self._problem.is_fault and self._has_failed_at_handover(leases.decode):
            prefiller.health.request_faulted("a failed transfer")

    async def _prefill(
        self, server: Server, handshake: Handshake, reply: Answer
    ) -> bytes | Problem:
        if isinstance(connection := await self._connect(server), Problem):
            return connection
        body, timeout_s = handshake.prefill_body(), self._config.timeouts.first_byte_s
        try:
            head = self._request_head(server, body)
            return await handshake.prefill(connection, head, body, timeout_s, reply)
        finally:
            server.pool.put_back(connection)

    async def _run_leg(self, lease: Lease, body: bytes) -> None:
        server, leg = self._start_leg(lease)
        try:
            await self._relay(server, lease, body)
        finally:
            leg.ended_at = self._service.clock()
            leg.error = self._problem.code if self._problem else None
            self._settle(server, lease)

    def _start_leg(self, lease: Lease) -> tuple[Server, Leg]:
        server = cast(Server, lease.backend)
        self._retries.note_leg(server, lease.request)
        host, port = server.address.host, server.address.port
        return server, start_leg(lease, self._timeline, host, port, self._service.clock())

    async def _connect(self, server: Server) -> Connection | Problem:
        try:
            # After a failure, the rest of a pool may be just as stale.
            connection = server.pool.reuse() if len(self._timeline.attempts) == 1 else None
            return connection or await server.pool.connect(self._config.timeouts.connect_s)
        except OSError as error:
            if isinstance(error, ConnectionRefusedError):
                server.health.mark_down("it refused a connection")
            return problems.from_connect_error(error)

    def _request_head(self, server: Server, body: bytes) -> bytes:
        own = {"x-request-id": self._timeline.request_id}
        if traceparent := self._service.recorder.tracer.traceparent(self._trace):
            own["traceparent"] = traceparent
        return request_head(self._http, server, len(body), own, bool(self._config.tenants))

    async def _relay(self, server: Server, lease: Lease, body: bytes) -> None:
        if isinstance(connection := await self._connect(server), Problem):
            self._problem = connection
            return

        def on_first_token() -> None:
            lease.mark_first_token(self._timeline.answer.token_times)
            self._note_owner(server)

        job = Job(
            self._route,
            self._timeline,
            self._config.timeouts,
            self._reply_headers(),
            self._intake.hides_usage,
            on_first_token,
            will_retry=lambda problem: self._retries.avoid_after(problem) is not None,
        )
        self._relay_now = relay = Relay(job, connection, self._client, self._service.clock)
        try:
            await relay.run(self._request_head(server, body), body)
        finally:
            server.pool.put_back(connection)
            # Let go of the relay, which refers back to this and would keep the body in memory.
            self._problem, self._relay_now = relay.problem, None
            self._ended_between_events = relay.can_add_event

    def _settle(self, server: Server, lease: Lease) -> None:
        """Health hears first, so that the freed place is not given to a backend just ejected."""
        answer = self._timeline.answer
        self._timeline.neighbours = server.activity.some_streams()
        if self._problem is None:
            if self._route.operation:  # a frozen engine still tokenises
                server.health.request_succeeded()
            lease.finish(answer.prompt_tokens, answer.num_tokens)
            self._note_owner(server)
            if answer.prompt_tokens is None:
                self._service.sample_tokens(server, self._request.model, self._intake.sample)
        elif self._problem is not problems.CLIENT_LEFT:
            self._note_failure(server, lease)

    def _note_failure(self, server: Server, lease: Lease) -> None:
        if self._problem and self._problem.is_fault and not self._has_failed_at_handover(lease):
            server.health.request_faulted(self._problem.code)
        lease.fail()

    def _has_failed_at_handover(self, lease: Lease) -> bool:
        problem = None if self._client.has_begun else self._problem
        return problem is not None and is_from_handover(problem, lease.request)

    def _schedule_heartbeat(self) -> None:
        def beat() -> None:
            if self._can_add_event:
                self._client.heartbeat(reply_headers((), self._reply_headers()))
            self._schedule_heartbeat()

        if interval_s := self._config.timeouts.heartbeat_s:
            self._heartbeat = asyncio.get_running_loop().call_later(interval_s, beat)

    @property
    def _can_add_event(self) -> bool:
        client, relay = self._client, self._relay_now
        is_between_events = relay.can_add_event if relay else self._ended_between_events
        return not client.has_ended and (is_between_events or not client.has_begun)

    async def _flush(self) -> None:
        """The backend is free by now, but a drain must still wait for a slow reader."""
        if self._client.has_unsent_bytes:
            started_at = self._service.clock()
            if not await self._client.catch_up(self._config.timeouts.client_stall_s):
                self._problem = problems.CLIENT_STALLED
            self._timeline.client_waits.append((started_at, self._service.clock()))

    def _record(self) -> None:
        timeline, problem = self._timeline, self._problem
        timeline.ended_at, timeline.status = self._service.clock(), self._client.status
        if problem:
            timeline.outcome, timeline.error = problem.outcome, problem.code
            timeline.status = timeline.status or problem.status
            if leg := timeline.last_leg:
                leg.error = problem.code
        if self._reservation:
            self._reservation.settle(used_tokens(timeline, self._request))
        self._service.recorder.end(self._trace, timeline)
        self._service.request_log.note(timeline, self._trace.span.trace_id, self._config.log)

    def _conclude(self) -> web.StreamResponse:
        client, problem, api = self._client, self._problem, self._route.api
        if problem and client.status is None:
            response = problems.error_response(problem, api, self._reply_headers())
            if self._service.is_draining:
                response.force_close()
            return response
        if problem and self._can_add_event:
            client.write(problems.error_event(problem, api))
        return client.response()

    def _note_owner(self, server: Server) -> None:
        if self._route.api is Api.RESPONSES and (response_id := self._timeline.answer.id):
            self._service.note_owner(Owner(response_id, server.name, self._timeline.tenant))

    def _reply_headers(self) -> dict[str, str]:
        timeline, trace_id = self._timeline, f"{self._trace.span.trace_id:032x}"
        headers = {"x-request-id": timeline.request_id, "x-tokenlane-trace-id": trace_id}
        headers |= self._more_headers
        if timeline.class_name:
            headers["x-tokenlane-class"] = timeline.class_name
        if timeline.queue_ms is not None:
            headers["x-tokenlane-queue-ms"] = f"{timeline.queue_ms:.1f}"
        if leg := timeline.last_leg:
            headers["x-tokenlane-backend"] = leg.backend
        if leg := timeline.prefill_leg:
            headers["x-tokenlane-prefill-backend"] = leg.backend
        return headers
