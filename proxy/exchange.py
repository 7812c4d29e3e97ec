"""A request's way: inspect, classify, admit, wait, route, relay, record."""

import asyncio
import errno
import logging
import re
import time
from typing import cast

from aiohttp import web

from backends.connection import Connection
from backends.server import Server
from policies.base import Refusal
from policies.lease import Lease
from policies.request import Request
from policies.waiting import Ticket
from proxy import problems
from proxy.client import Client
from proxy.exact_counts import ask_for_usage
from proxy.headers import request_head
from proxy.inspection import Look, inspect, read_body
from proxy.problems import Problem, Retry
from proxy.relay import Job, Relay
from proxy.routes import Api, Route
from proxy.service import Service
from tracing.timeline import Answer, Attempt, Leg, Timeline

log = logging.getLogger("tokenlane")

_USABLE_REQUEST_ID = re.compile(r"[!-~]{1,200}")
_LOCAL_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.EADDRNOTAVAIL)


class Exchange:
    """aiohttp cancels the handler when the client leaves, so every `await` here is an exit."""

    _request: Request
    _look: Look
    _body: bytes

    def __init__(
        self,
        service: Service,
        http: web.BaseRequest,
        transport: asyncio.Transport,
        route: Route,
        stored_id: str | None,
    ) -> None:
        self._service = service
        self._config = service.config
        self._http = http
        self._route = route
        self._stored_id = stored_id
        self._client = Client(http, transport)
        self._trace = service.recorder.begin(http.headers)
        self._trace_id = f"{self._trace.span.trace_id:032x}"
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
        self._problem: Problem | None = problems.CLIENT_LEFT  # until it gets further
        self._owner: Server | None = None
        self._tried: frozenset[Server] = frozenset()
        self._hides_usage = self._can_add_event = False

    async def run(self) -> web.StreamResponse:
        try:
            async with asyncio.timeout(None) as cutoff:
                self._service.cutoffs.add(cutoff)
                try:
                    await self._serve()
                except Exception:
                    log.exception("request %s failed", self._timeline.request_id)
                    self._problem = problems.PROXY_ERROR
                response = self._conclude()
                await self._flush()
                return response
        except TimeoutError:
            self._problem = problems.SHUTDOWN
            return self._conclude()
        finally:
            self._service.cutoffs.discard(cutoff)
            self._record()

    async def _serve(self) -> None:
        if problem := await self._take_in():
            self._problem = problem
            return
        scheduler = self._service.scheduler
        self._request = scheduler.classify(self._look.request)
        avoid: frozenset[Server] | None = frozenset()
        while avoid is not None:
            self._problem = problems.CLIENT_LEFT
            decided = asyncio.Event()
            ticket = Ticket(self._request, decided.set, avoid, self._owner)
            scheduler.submit(ticket)
            try:
                await self._attempt(ticket, decided)
            finally:
                scheduler.close(ticket)
            avoid = self._avoid_on_retry(self._problem)

    async def _take_in(self) -> Problem | None:
        service, timeline, route = self._service, self._timeline, self._route
        if service.is_draining:
            return problems.SHUTDOWN
        body = await read_body(self._http, self._config.limits.max_body_mb)
        if isinstance(body, Problem):
            return body
        timeline.upload_s = service.clock() - timeline.arrived_at
        look = inspect(route, body, self._http.headers, timeline.arrived_at)
        if isinstance(look, Problem):
            return look
        request, self._look, self._body = look.request, look, body
        timeline.model, timeline.streamed = request.model, request.streamed
        timeline.max_tokens, timeline.num_choices = request.max_tokens, request.num_choices

        if not service.fleet.serves(request.model):
            await service.fleet.search_for_models()
            if not service.fleet.serves(request.model):
                return problems.model_not_found(request.model)
        if stored_id := self._stored_id or look.previous_response_id:
            owner = service.response_owners.get(stored_id)
            self._owner = owner if owner in service.fleet.monitors else None
        # The other APIs put usage in every stream.
        may_lack_usage = request.streamed and route.generates and route.api is Api.OPENAI
        if may_lack_usage and self._config.tracing.exact_token_counts:
            edited = ask_for_usage(body)
            self._body, self._hides_usage = edited or body, edited is not None
        return None

    async def _attempt(self, ticket: Ticket, decided: asyncio.Event) -> None:
        timeline = self._timeline
        attempt = Attempt(ticket.queued_at if timeline.attempts else timeline.arrived_at)
        timeline.attempts.append(attempt)
        timeline.answer = Answer()
        try:
            await decided.wait()
        finally:
            attempt.decided_at, attempt.held_by = self._service.clock(), ticket.held_by
            self._note_class(ticket.request)  # a reload may have changed it
        if isinstance(ticket.decision, Refusal):
            self._problem = problems.from_refusal(ticket.decision)
            return
        lease = cast(Lease, ticket.decision)
        server = cast(Server, lease.backend)
        self._tried |= {server}
        host, port = server.address.host, server.address.port
        leg = Leg(server.name, host, port, lease.reason, lease.cached_tokens, attempt.decided_at)
        attempt.legs.append(leg)
        try:
            await self._relay(server, lease)
        finally:
            leg.ended_at = self._service.clock()
            leg.error = self._problem.code if self._problem else None
            self._settle(server, lease)

    async def _relay(self, server: Server, lease: Lease) -> None:
        connection = await self._connect(server)
        if isinstance(connection, Problem):
            self._problem = connection
            return

        def on_first_token() -> None:
            lease.mark_first_token()
            self._note_owner(server)

        job = Job(
            self._route,
            self._timeline,
            self._config.timeouts,
            self._reply_headers(),
            self._hides_usage,
            on_first_token,
            will_retry=lambda problem: self._avoid_on_retry(problem) is not None,
        )
        own = {"x-request-id": self._timeline.request_id}
        if traceparent := self._service.recorder.tracer.traceparent(self._trace):
            own["traceparent"] = traceparent
        relay = Relay(job, connection, self._client, self._service.clock)
        try:
            await relay.run(request_head(self._http, server, len(self._body), own), self._body)
        finally:
            server.pool.put_back(connection)
            self._problem, self._can_add_event = relay.problem, relay.can_add_event

    async def _connect(self, server: Server) -> Connection | Problem:
        # After a failure, the rest of a pool may be just as stale.
        if len(self._timeline.attempts) == 1 and (connection := server.pool.reuse()):
            return connection
        try:
            return await server.pool.connect(self._config.timeouts.connect_s)
        except OSError as error:
            if error.errno in _LOCAL_SHORTAGES:
                return problems.OUT_OF_SOCKETS
            if isinstance(error, ConnectionRefusedError):
                server.health.mark_down("it refused a connection")
            return problems.UNREACHABLE

    def _settle(self, server: Server, lease: Lease) -> None:
        """Health hears first, so that the freed place is not given to a backend just ejected."""
        problem, answer = self._problem, self._timeline.answer
        if problem is None:
            server.health.request_succeeded()
            lease.finish(answer.prompt_tokens, answer.num_tokens)
            self._note_owner(server)
            if answer.prompt_tokens is None:
                self._service.sample_tokens(server, self._request.model, self._look.sample)
        elif problem is not problems.CLIENT_LEFT:
            if problem.is_fault:
                server.health.request_faulted(problem.code)
            lease.fail()

    def _avoid_on_retry(self, problem: Problem | None) -> frozenset[Server] | None:
        """The backends that a retry must keep off, or None if there is to be no retry."""
        if (
            problem is None
            or problem.retry is Retry.NEVER
            or self._client.status is not None
            or len(self._timeline.attempts) > self._config.limits.max_retries
        ):
            return None
        if self._service.scheduler.candidates(self._request, self._tried, self._owner):
            return self._tried
        return frozenset() if problem.retry is Retry.ANYWHERE else None

    def _conclude(self) -> web.StreamResponse:
        client, problem, api = self._client, self._problem, self._route.api
        if problem and client.status is None:
            self._timeline.status = problem.status
            response = problems.error_response(problem, api, self._reply_headers())
            if self._service.is_draining:
                response.force_close()
            return response
        if problem and not client.has_ended and self._can_add_event:
            client.write(problems.error_event(problem, api))
        return client.response()

    async def _flush(self) -> None:
        if self._client.has_unsent_bytes:
            started_at = self._service.clock()
            if not await self._client.catch_up(self._config.timeouts.client_stall_s):
                self._problem = problems.CLIENT_STALLED
            self._timeline.client_waits.append((started_at, self._service.clock()))

    def _record(self) -> None:
        service, timeline, problem = self._service, self._timeline, self._problem
        timeline.ended_at = service.clock()
        timeline.status = self._client.status or timeline.status
        if problem:
            timeline.outcome, timeline.error = problem.outcome, problem.code
            if leg := timeline.last_leg:
                leg.error = problem.code
        service.recorder.end(self._trace, timeline)

    def _note_class(self, request: Request) -> None:
        timeline, self._request = self._timeline, request
        timeline.class_name = request.request_class.name
        timeline.estimated_prompt_tokens = request.prompt_tokens
        timeline.expected_output_tokens = request.expected_output_tokens
        timeline.ttft_target_ms, timeline.tpot_target_ms, timeline.total_target_ms = request.targets

    def _note_owner(self, server: Server) -> None:
        if self._route.api is Api.RESPONSES and (response_id := self._timeline.answer.id):
            self._service.response_owners.put(response_id, server)

    def _reply_headers(self) -> dict[str, str]:
        timeline = self._timeline
        headers = {"x-request-id": timeline.request_id, "x-tokenlane-trace-id": self._trace_id}
        if timeline.class_name:
            headers["x-tokenlane-class"] = timeline.class_name
            headers["x-tokenlane-queue-ms"] = f"{timeline.queue_ms:.1f}"
        if leg := timeline.last_leg:
            headers["x-tokenlane-backend"] = leg.backend
        return headers
