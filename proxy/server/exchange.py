"""A request's way: inspect, classify, admit, wait, route, relay, record."""

import asyncio
import logging
import re
import time
from functools import partial

from aiohttp import web
from msgspec.structs import replace

from backends.server import Server
from policies.api.policy import Refusal
from policies.api.request import Request
from policies.scheduler.accounts import Reservation
from policies.scheduler.decode_lease import SplitLeases
from policies.scheduler.lease import Lease
from policies.scheduler.queue import Ticket
from proxy.ingress.body_memory import Buffer
from proxy.ingress.intake import Intake, take_in
from proxy.ingress.routes import Route
from proxy.lifecycle import errors
from proxy.lifecycle.errors import RequestError
from proxy.lifecycle.retries import Retries
from proxy.lifecycle.timelines import note_class, note_decision, used_tokens
from proxy.relay.client import Client
from proxy.relay.headers import (
    cors_headers,
    own_reply_headers,
    rate_limit_headers,
    reply_headers,
)
from proxy.relay.upstream import Dispatch
from proxy.server.service import Service
from tracing.timeline import Answer, Attempt, Timeline

log = logging.getLogger("tokenlane")

_USABLE_REQUEST_ID = re.compile(r"[!-~]{1,200}")


class Exchange:
    """aiohttp cancels the handler when the client leaves, so every `await` here is an exit."""

    _intake: Intake
    _request: Request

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
        self._error: RequestError | None = errors.CLIENT_LEFT  # stands if an `await` is cancelled
        self._dispatch: Dispatch | None = None
        self._buffer = Buffer(service.budgets)
        self._reservation: Reservation | None = None
        self._heartbeat: asyncio.TimerHandle | None = None
        self._more_headers = cors_headers(http, self._config.cors_origins)
        self._reply_headers = partial(
            own_reply_headers, self._timeline, self._trace.span.trace_id, self._more_headers
        )

    async def run(self) -> web.StreamResponse:
        cutoff = asyncio.timeout(None)
        try:
            async with cutoff:
                self._service.cutoffs.add(cutoff)
                await self._serve()
        except Exception:
            if not cutoff.expired():
                log.exception("request %s failed", self._timeline.request_id)
            self._error = errors.SHUTDOWN if cutoff.expired() else errors.PROXY_ERROR
        finally:
            self._service.cutoffs.discard(cutoff)
            self._buffer.release()
            if self._heartbeat:
                self._heartbeat.cancel()
            self._record()
        return self._conclude()

    async def _serve(self) -> None:
        scheduler = self._service.scheduler
        if isinstance(intake := await self._inspect(), RequestError):
            self._error = intake
            return
        self._intake, self._request = intake, scheduler.classify(intake.request)
        if error := await self._hold_to_rate_limit():
            self._error = error
            return
        self._dispatch = dispatch = self._new_dispatch()
        if self._request.streamed and self._route.generates:
            self._schedule_heartbeat()

        avoid = frozenset[Server]()
        while True:
            self._error, decided = errors.CLIENT_LEFT, asyncio.Event()
            ticket = Ticket(self._request, decided.set, avoid, self._intake.owner)
            scheduler.submit(ticket)  # it admits and routes, now or when something changes
            try:
                if isinstance(decision := await self._wait(ticket, decided), Refusal):
                    self._error = errors.from_refusal(decision)
                    break
                try:
                    await dispatch.run(decision)  # relays
                finally:
                    self._error = dispatch.error
            finally:
                scheduler.close(ticket)
            if (to_avoid := dispatch.retries.claim(self._error)) is None:
                break
            self._request, avoid = replace(self._request, may_split=False), to_avoid
        await self._flush()

    async def _inspect(self) -> Intake | RequestError:
        service, timeline = self._service, self._timeline
        if service.is_refusing:
            return errors.SHUTDOWN
        if isinstance(tenant := service.tenants.identify(self._http.headers), RequestError):
            return tenant
        timeline.tenant = tenant.name
        return await take_in(service, self._http, self._route, tenant, timeline, self._buffer)

    async def _hold_to_rate_limit(self) -> RequestError | None:
        service = self._service
        if service.replica:
            reserved = await service.replica.rates.reserve(self._request)
        else:
            reserved = service.scheduler.reserve(self._request)
        if reserved:
            account = service.scheduler.knowledge.accounts.of(self._request)
            self._more_headers |= rate_limit_headers(account)
            if isinstance(reserved, Refusal):
                note_class(self._timeline, self._request)
                return errors.from_refusal(reserved)
            self._reservation = reserved
        service.budgets.note_request(self._config.limits)
        return None

    async def _wait(self, ticket: Ticket, decided: asyncio.Event) -> Lease | SplitLeases | Refusal:
        timeline = self._timeline
        queued_at = ticket.queued_at if timeline.attempts else timeline.arrived_at
        timeline.attempts.append(Attempt(queued_at))
        timeline.answer = Answer()
        try:
            await decided.wait()
        finally:
            self._request = ticket.request  # a reload may have changed its class
            note_decision(timeline, ticket, self._service.clock())
        assert ticket.decision is not None
        return ticket.decision

    def _new_dispatch(self) -> Dispatch:
        service, config, client, intake = self._service, self._config, self._client, self._intake
        return Dispatch(
            service,
            config,
            self._http,
            client,
            self._route,
            intake,
            self._timeline,
            self._trace,
            Retries(service, config.limits, client, intake.owner),
            self._reply_headers,
        )

    def _schedule_heartbeat(self) -> None:
        def beat() -> None:
            if self._can_add_event:
                self._client.heartbeat(reply_headers((), self._reply_headers()))
            self._schedule_heartbeat()

        if interval_s := self._config.timeouts.heartbeat_s:
            self._heartbeat = asyncio.get_running_loop().call_later(interval_s, beat)

    @property
    def _can_add_event(self) -> bool:
        client, dispatch = self._client, self._dispatch
        is_between_events = dispatch is not None and dispatch.is_between_events
        return not client.has_ended and (is_between_events or not client.has_begun)

    async def _flush(self) -> None:
        """The backend is free by now, but a drain must still wait for a slow reader."""
        if self._client.has_unsent_bytes:
            started_at = self._service.clock()
            if not await self._client.catch_up(self._config.timeouts.client_stall_s):
                self._error = errors.CLIENT_STALLED
            self._timeline.client_waits.append((started_at, self._service.clock()))

    def _record(self) -> None:
        timeline, error = self._timeline, self._error
        timeline.ended_at, timeline.status = self._service.clock(), self._client.status
        if error:
            timeline.outcome, timeline.error = error.outcome, error.code
            timeline.status = timeline.status or error.status
            if call := timeline.last_call:
                call.error = error.code
        if self._reservation:
            self._reservation.settle(used_tokens(timeline, self._request))
        self._service.recorder.end(self._trace, timeline)
        self._service.request_log.note(timeline, self._trace.span.trace_id, self._config.log)

    def _conclude(self) -> web.StreamResponse:
        client, error, api = self._client, self._error, self._route.api
        if error and client.status is None:
            response = errors.error_response(error, api, self._reply_headers())
            if self._service.is_draining:
                response.force_close()
            return response
        if error and self._can_add_event:
            client.write(errors.error_event(error, api))
        return client.response()
