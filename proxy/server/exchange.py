"""Drives one request's lifecycle over real sockets."""

import asyncio
import logging
import re
import time
from collections.abc import Awaitable

from aiohttp import web
from msgspec import Struct

from proxy.ingress.ingress import Ingress
from proxy.ingress.throttles import BodyMemory, Buffer
from proxy.lifecycle.attempts import Shared
from proxy.lifecycle.lifecycle import Call, Lifecycle
from proxy.protocol import errors
from proxy.protocol.error_replies import error_event, error_response
from proxy.protocol.errors import RequestError
from proxy.protocol.routes import Api, Route
from proxy.relay.background import is_unfinished
from proxy.relay.client import Client
from proxy.relay.headers import ReplyHeaders, cors_headers
from proxy.relay.resume.continuation import Resumable
from proxy.relay.upstream import Egress, Upstream
from proxy.server.logs import RequestLog
from proxy.server.shutdown import Shutdown
from tracing.recorder import Recorder
from tracing.timeline import Timeline

log = logging.getLogger("tokenlane")

_USABLE_REQUEST_ID = re.compile(r"[!-~]{1,200}")


class Pipeline(Struct, frozen=True):
    """The steps of a request's way, as the config that it arrived under set them up."""

    ingress: Ingress
    lifecycle: Shared
    egress: Egress
    recorder: Recorder
    request_log: RequestLog
    body_memory: BodyMemory
    shutdown: Shutdown


class Exchange:
    """One request and its reply. When the client leaves, any `await` here is cancelled."""

    def __init__(
        self, pipeline: Pipeline, http: web.BaseRequest, transport: asyncio.Transport, route: Route
    ) -> None:
        self._pipeline = pipeline
        self._config = pipeline.egress.config
        self._clock = pipeline.egress.clock
        self._http = http
        self._route = route
        timeline = self._timeline = Timeline(
            request_id=http.headers.get("x-request-id", ""),
            method=http.method,
            route=route.path,
            operation=route.operation,
            arrived_at=self._clock(),
            arrived_unix_ns=time.time_ns(),
        )
        trace = self._trace = pipeline.recorder.begin(http.headers, timeline)
        if not (timeline.request_id and _USABLE_REQUEST_ID.fullmatch(timeline.request_id)):
            timeline.request_id = f"{trace.span_id:016x}"
        origins = self._config.cors_origins
        cors = cors_headers(http, origins) if origins else {}
        self._headers = ReplyHeaders(timeline, trace.trace_id, self._clock, cors)
        self._client = Client(http, transport, self._headers.now)
        self._woken = asyncio.Event()
        self._lifecycle = Lifecycle(pipeline.lifecycle, timeline, self._woken.set)
        self._upstream: Upstream | None = None
        self._buffer = Buffer(pipeline.body_memory)
        self._heartbeat: asyncio.TimerHandle | None = None
        self._accepted_call: Call | None = None
        """The call of a background response, which goes on after the client has its reply."""

    async def run(self) -> web.StreamResponse:
        if self._pipeline.shutdown.closes_connections:
            self._client.close_after_reply()
        error = await self._to_the_end(self._serve())
        return self._conclude(error) if error else self._client.response()

    async def _to_the_end(self, work: Awaitable[RequestError | None]) -> RequestError | None:
        """Does the work in such a way that, however it ends, the request is recorded once."""
        cutoff, cutoffs = asyncio.timeout(None), self._pipeline.shutdown.cutoffs
        error: RequestError | None = errors.CLIENT_LEFT
        try:
            async with cutoff:
                cutoffs.add(cutoff)
                error = await work
        except asyncio.CancelledError:
            if self._lifecycle.is_done:
                error = self._lifecycle.error
            elif self._upstream:
                error = self._upstream.result_if_cancelled
            raise
        except Exception:
            if not cutoff.expired():
                log.exception("request %s failed", self._timeline.request_id)
            error = errors.SHUTDOWN if cutoff.expired() else errors.PROXY_ERROR
        finally:
            self._pipeline.shutdown.note_end(cutoff)
            if call := self._accepted_call:
                self._accepted_call = None
                self._pipeline.egress.background.start(self._finish_in_background(call))
            else:
                self._end(error)
        return error

    async def _finish_in_background(self, call: Call) -> None:
        async def finish() -> RequestError | None:
            assert self._upstream
            self._lifecycle.advance(await self._upstream.follow_in_background(call))
            return self._lifecycle.error

        await self._to_the_end(finish())

    async def _serve(self) -> RequestError | None:
        pipeline, lifecycle, timeline = self._pipeline, self._lifecycle, self._timeline
        if pipeline.shutdown.is_refusing:
            return errors.SHUTDOWN
        tenant = pipeline.ingress.setup.tenants.identify(self._http.headers)
        if isinstance(tenant, RequestError):
            return tenant
        timeline.tenant = tenant.name
        intake = await pipeline.ingress.take_in(
            self._http, self._route, tenant, timeline, self._buffer
        )
        if isinstance(intake, RequestError) or intake.error:
            return intake if isinstance(intake, RequestError) else intake.error
        self._headers.from_policies = intake.request.reply_headers
        own = {"x-request-id": timeline.request_id}
        if traceparent := pipeline.recorder.tracer.traceparent(self._trace):
            own["traceparent"] = traceparent
        upstream = self._upstream = Upstream(
            pipeline.egress, self._http, self._client, self._route, intake, lifecycle, own
        )
        if intake.request.streamed and self._route.generates:
            interval_s, loop = self._config.timeouts.heartbeat_s, asyncio.get_running_loop()
            self._heartbeat = loop.call_later(interval_s, self._beat_if_silent, time.monotonic())
            if self._config.resume.enabled:
                upstream.resumable, lifecycle.stream = (
                    Resumable(self._route, intake, self._config.tracing.ask_for_usage is not False),
                    upstream,
                )
        step = lifecycle.begin(intake.request, intake.only)
        while step:
            if isinstance(step, Call):
                error = await upstream.call(step)
                if (
                    self._route.api is Api.RESPONSES
                    and not error
                    and is_unfinished(timeline.answer)
                ):
                    self._accepted_call = step
                    return await self._flush() if self._client.has_unsent_bytes else None
                step = lifecycle.advance(error)
            else:
                await self._woken.wait()
                self._woken.clear()
                step = lifecycle.advance(None)
        error = lifecycle.error and await upstream.pass_on_withheld(lifecycle.error)
        return await self._flush() or error if self._client.has_unsent_bytes else error

    def _beat_if_silent(self, started_at: float) -> None:
        """Sends a comment on a silent stream, which load balancers would otherwise cut."""
        assert self._upstream
        interval_s, now = self._config.timeouts.heartbeat_s, time.monotonic()
        due_at = max(started_at, self._client.sent_at, self._upstream.passed_on_at) + interval_s
        if now >= due_at:
            due_at = now + interval_s
            if self._can_add_event:
                self._client.heartbeat()
        loop = asyncio.get_running_loop()
        self._heartbeat = loop.call_later(due_at - now, self._beat_if_silent, started_at)

    @property
    def _can_add_event(self) -> bool:
        client, upstream = self._client, self._upstream
        is_between_events = upstream is not None and upstream.is_between_events
        return not client.has_ended and (is_between_events or not client.has_begun)

    async def _flush(self) -> RequestError | None:
        """Waits for a slow reader. The backend is free by now, but a drain must still wait."""
        started_at = self._clock()
        has_caught_up = await self._client.catch_up(self._config.timeouts.client_stall_s)
        self._timeline.client_waits.append((started_at, self._clock()))
        return None if has_caught_up else errors.CLIENT_STALLED

    def _end(self, error: RequestError | None) -> None:
        self._buffer.release()
        if self._heartbeat:
            self._heartbeat.cancel()
        self._lifecycle.end(error, self._client.status)
        if self._upstream:
            self._upstream.close()
        self._pipeline.recorder.end(self._trace, self._timeline)
        self._pipeline.request_log.note(self._timeline, self._trace.trace_id, self._config.log)

    def _conclude(self, error: RequestError) -> web.StreamResponse:
        client, api = self._client, self._route.api
        if client.status is None:
            response = error_response(error, api, self._headers.now())
            if self._pipeline.shutdown.closes_connections:
                response.force_close()
            return response
        if self._upstream and self._can_add_event:
            client.write(error_event(error, api, self._upstream.response_id))
        return client.response()
