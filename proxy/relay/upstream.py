"""Carries out a request's upstream calls over real connections."""

import asyncio
from collections.abc import Callable
from functools import partial
from http import HTTPStatus
from typing import Any, NamedTuple

import msgspec
from aiohttp import web
from msgspec import Struct

from backends.connection import Connection
from backends.fleet import Fleet
from backends.server import Server
from proxy.config.schema import Config
from proxy.ingress.body_edits import with_model
from proxy.ingress.intake import Intake
from proxy.ingress.routes import Api, Route
from proxy.ingress.stored_responses import StoredResponses
from proxy.lifecycle import errors
from proxy.lifecycle.errors import RequestError
from proxy.lifecycle.lifecycle import Call, Lifecycle
from proxy.relay.client import Client
from proxy.relay.handshake import Handshake
from proxy.relay.headers import reply_headers, request_head
from proxy.relay.relay import Job, Relay, Withheld
from proxy.relay.resume.continuation import Continuation, Resumable
from proxy.relay.resume.seams import CannotResume
from proxy.relay.resume.writer import Json
from proxy.relay.usage import note_whole_reply
from proxy.relay.whole_call import WholeCall
from proxy.replicas.messages import Owner
from tracing.tasks import Background
from tracing.timeline import Answer, Outcome


class Egress(Struct, frozen=True):
    """What the upstream calls of all requests work with."""

    config: Config
    fleet: Fleet
    stored_responses: StoredResponses
    background: Background
    clock: Callable[[], float]
    lag_s: Callable[[float, float], float]


class _Prefilled(NamedTuple):
    """A prefill whose KV blocks no decoder has been asked to pull yet."""

    handshake: Handshake
    reply: WholeCall
    decoder: Server


class _CallError(Exception):
    def __init__(self, error: RequestError) -> None:
        self.error = error


class Upstream(Struct):
    egress: Egress
    http: web.BaseRequest
    client: Client
    route: Route
    intake: Intake
    lifecycle: Lifecycle
    own_request_headers: dict[str, str]
    own_reply_headers: Callable[[], dict[str, str]]
    resumable: Resumable | None = None

    result_if_cancelled: RequestError | None = errors.CLIENT_LEFT
    """How the call that was cancelled had ended. A client may leave after a whole answer."""
    withheld: Withheld | None = None
    _relay: Relay | None = None
    _ended_between_events: bool = False
    _prefilled: _Prefilled | None = None
    _decode_body: bytes = b""

    @property
    def is_between_events(self) -> bool:
        return self._relay.can_add_event if self._relay else self._ended_between_events

    @property
    def _body(self) -> bytes:
        return (self.resumable or self.intake).body

    async def call(self, call: Call) -> RequestError | None:
        fleet = self.egress.fleet
        server = fleet.server_of(call.lease.backend)
        call.record.host, call.record.port = server.address.host, server.address.port
        call.record.rank = server.rank
        try:
            if call.decoder:
                return await self._prefill(call, server, fleet.server_of(call.decoder))
            if call.lease.request.stage == "decode":
                return await self._answer(server, self._decode_body)
            self._prefilled = None
            if self.resumable and self.client.has_begun:
                return await self._resume(call, server, self.resumable)
            return await self._answer(server, self._body)
        except asyncio.CancelledError:
            if self._prefilled:
                self.egress.background.start(self._release(self._prefilled))
            raise

    def pass_on_withheld(self) -> RequestError | None:
        """Gives the client the last reply that a backend gave, and returns its error."""
        if (withheld := self.withheld) is None or self.client.status is not None:
            return None
        headers = reply_headers(withheld.headers, self.own_reply_headers())
        self.client.start(withheld.status, headers, len(withheld.body), withheld.body)
        self.client.end()
        return withheld.error

    # The call whose reply goes to the client.

    async def _answer(
        self, server: Server, body: bytes, rest: Continuation | None = None
    ) -> RequestError | None:
        if isinstance(named := self._named(body), RequestError):
            return named
        if isinstance(connection := await self._connect(server), RequestError):
            return connection
        lifecycle, self._prefilled = self.lifecycle, None

        def on_first_token() -> None:
            lifecycle.note_first_token()
            self._note_owner(server)

        job = Job(
            self.route,
            lifecycle.timeline,
            self.egress.config.timeouts,
            self.own_reply_headers(),
            self.intake.hides_usage,
            lifecycle.note_reply_started,
            on_first_token,
            lifecycle.will_retry,
            self.resumable.transcript if self.resumable else None,
            rest.splice if rest else None,
            lambda: server.endpoint.tokens_counted_at if b'"tools"' in body else 0.0,
            self.egress.lag_s,
        )
        self._relay = relay = Relay(job, connection, self.client, self.egress.clock)
        server.health.movers.add(relay.move)
        try:
            return await relay.run(self._head(server, named, rest.path if rest else None), named)
        except asyncio.CancelledError:
            self.result_if_cancelled = relay.error
            raise
        finally:
            server.health.movers.discard(relay.move)
            server.pool.put_back(connection)
            # The relay refers back to this object, and the cycle would keep the body in memory.
            self._relay, self._ended_between_events = None, relay.can_add_event
            self.withheld = relay.withheld or self.withheld
            if relay.error is None:
                self._note_owner(server)
                if lifecycle.timeline.answer.prompt_tokens is None:
                    model, sample = lifecycle.timeline.model, self.intake.sample
                    self.egress.fleet.sample_prompt(server, model, sample)
            elif relay.error.status == HTTPStatus.NOT_FOUND and self.intake.request.model:
                self.egress.fleet.note_not_found(server)

    def _note_owner(self, server: Server) -> None:
        timeline = self.lifecycle.timeline
        if self.route.api is Api.RESPONSES and (response_id := timeline.answer.id):
            owner = Owner(response_id, server.name, timeline.tenant, server.rank)
            self.egress.stored_responses.note(owner)

    # The rest of an answer that broke off.

    async def _resume(
        self, call: Call, server: Server, resumable: Resumable
    ) -> RequestError | None:
        context_tokens = server.backend.context_tokens.get(call.lease.request.model)
        try:
            rest = await resumable.continuation(partial(self._ask, server), context_tokens)
        except _CallError as failed:
            return failed.error
        except CannotResume as obstacle:
            resumable.rule_out(str(obstacle))
            return errors.NOT_CONTINUED
        error = await self._answer(server, rest.body if rest else self._body, rest)
        if error is errors.NOT_CONTINUED:
            resumable.rule_out("token_ids_ignored")
        return error

    async def _ask(self, server: Server, path: str, question: Json) -> Any:
        reply, timeout_s = WholeCall(), self.egress.config.timeouts.first_byte_s
        error = await self._fetch(server, msgspec.json.encode(question), reply, timeout_s, path)
        if error and error.outcome is not Outcome.CLIENT_ERROR:
            raise _CallError(error)
        return None if error else msgspec.json.decode(reply.body)

    # The prefill of a disaggregated request.

    async def _prefill(self, call: Call, server: Server, decoder: Server) -> RequestError | None:
        handshake, reply = Handshake(self._body), WholeCall()
        self._prefilled = _Prefilled(handshake, reply, decoder)
        timeout_s = self.egress.config.timeouts.first_byte_s
        if error := await self._fetch(server, handshake.prefill_body(), reply, timeout_s):
            return error
        if not (body := handshake.decode_body(reply.body)):
            return errors.NO_HANDOVER
        self._decode_body, call.record.reply = body, Answer()
        note_whole_reply(call.record.reply, bytes(reply.body))
        return None

    async def _release(self, prefilled: _Prefilled) -> None:
        """Frees a prefill's blocks, which only a decoder can do before their lease runs out."""
        if body := prefilled.handshake.release_body(prefilled.reply.body):
            timeout_s = self.egress.config.timeouts.connect_s
            await self._fetch(prefilled.decoder, body, WholeCall(), timeout_s)

    async def _fetch(
        self,
        server: Server,
        body: bytes,
        reply: WholeCall,
        timeout_s: float,
        path: str | None = None,
    ) -> RequestError | None:
        if isinstance(named := self._named(body), RequestError):
            return named
        if isinstance(connection := await self._connect(server), RequestError):
            return connection
        try:
            return await reply.run(connection, self._head(server, named, path), named, timeout_s)
        finally:
            server.pool.put_back(connection)

    # What all calls share.

    async def _connect(self, server: Server) -> Connection | RequestError:
        try:
            # After a failure, the rest of a pool may be just as stale.
            is_first_try = len(self.lifecycle.timeline.attempts) == 1
            connection = server.pool.reuse() if is_first_try else None
            return connection or await server.pool.connect(self.egress.config.timeouts.connect_s)
        except OSError as error:
            if isinstance(error, ConnectionRefusedError):
                server.endpoint.mark_down("it refused a connection")
            return errors.from_connect_error(error)

    def _named(self, body: bytes) -> bytes | RequestError:
        """The body with the model that is being tried, in place of an alias."""
        request = self.lifecycle.request
        if request and request.alias and request.model:
            return with_model(body, request.alias, request.model)
        return body

    def _head(self, server: Server, body: bytes, path: str | None) -> bytes:
        own, has_tenants = self.own_request_headers, bool(self.egress.config.tenants)
        return request_head(self.http, server, len(body), own, has_tenants, path)
