"""Carries out a request's upstream calls over real connections."""

import asyncio
import re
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
from policies.scheduler.backend import Backend
from proxy.config.schema import Config
from proxy.lifecycle.lifecycle import Call, Lifecycle
from proxy.protocol import errors
from proxy.protocol.body_edits import with_cache_salt, with_model, with_usage, without_engine_fields
from proxy.protocol.error_replies import in_backends_words
from proxy.protocol.errors import RequestError
from proxy.protocol.handshake import Handshake
from proxy.protocol.intake import Intake
from proxy.protocol.response_ids import place_of
from proxy.protocol.routes import Api, Route
from proxy.relay import background
from proxy.relay.client import Client
from proxy.relay.filters import Filter, IdSealer, UsageHider
from proxy.relay.headers import request_head
from proxy.relay.relay import Relay, RelayJob
from proxy.relay.resume.continuation import Continuation, Resumable
from proxy.relay.resume.eligibility import obstacle_on
from proxy.relay.resume.resume_point import CannotResume
from proxy.relay.resume.writer import Json
from proxy.relay.usage import note_whole_reply
from proxy.relay.whole_call import WholeCall
from tracing.tasks import Background
from tracing.timeline import Answer, Outcome

# With one of these keys, an engine's parsers may keep tokens out of the stream for a long time.
_MAY_HIDE_TOKENS = re.compile(rb'"(?:tools|thinking|(?:include_|stream_)?reasoning(?:_effort)?)"')


class Egress(Struct, frozen=True):
    """What the upstream calls of all requests work with."""

    config: Config
    fleet: Fleet
    background: Background
    clock: Callable[[], float]
    lag_s: Callable[[float, float], float]


class _Prefilled(NamedTuple):
    """A prefill whose KV blocks no decoder has been asked to pull yet."""

    handshake: Handshake
    reply: WholeCall
    decoder: Server


class _Running(Struct):
    """The call whose reply goes to the client."""

    relay: Relay
    server: Server
    connection: Connection | None


class _CallError(Exception):
    def __init__(self, error: RequestError) -> None:
        self.error = error


class Upstream(Struct, eq=False):
    egress: Egress
    http: web.BaseRequest
    client: Client
    route: Route
    intake: Intake
    lifecycle: Lifecycle
    own_request_headers: dict[str, str]
    resumable: Resumable | None = None

    result_if_cancelled: RequestError | None = errors.CLIENT_LEFT
    """How the call that was cancelled had ended. A client may leave after a whole answer."""
    _relay: Relay | None = None
    _paused: _Running | None = None
    """The stream of a drained backend, which stays open until another has carried it on."""
    _withheld: _Running | None = None
    """The last error that a backend gave. The client gets it if no other backend does better."""
    _ended_between_events: bool = False
    _prefilled: _Prefilled | None = None
    _decode_body: bytes = b""

    @property
    def is_between_events(self) -> bool:
        return self._relay.can_add_event if self._relay else self._ended_between_events

    @property
    def passed_on_at(self) -> float:
        return self._relay.passed_on_at if self._relay else 0.0

    @property
    def response_id(self) -> str:
        """The id by which the client knows the answer, if it has been given one."""
        plain = self.lifecycle.timeline.answer.id or ""
        return self.intake.known_ids.get(plain, plain)

    # What the lifecycle asks about resuming.

    @property
    def max_resumptions(self) -> int:
        return self.egress.config.resume.max_resumptions

    def obstacle(self) -> str | None:
        return self.resumable.obstacle() if self.resumable else None

    def can_continue_on(self, backend: Backend) -> bool:
        endpoint = self.egress.fleet.server_of(backend).endpoint
        return obstacle_on(endpoint, self.lifecycle.timeline.model) is None

    @property
    def paused_on(self) -> Backend | None:
        return self._paused.server.backend if self._paused else None

    # What the exchange calls.

    async def call(self, call: Call) -> RequestError | None:
        fleet = self.egress.fleet
        server = fleet.server_of(call.lease.backend)
        call.record.host, call.record.port = server.address.host, server.address.port
        try:
            if call.decoder:
                return await self._prefill(call, server, fleet.server_of(call.decoder))
            if call.lease.request.stage == "decode":
                return await self._answer(server, self._decode_body)
            self._prefilled = None
            if (running := self._paused) and running.server is server:
                self._paused = None
                running.relay.go_on()
                return await self._run(running)
            if self.resumable and self.client.has_begun:
                return await self._resume(call, server, self.resumable)
            return await self._answer(
                server, self._first_body(server) if self.resumable else self.intake.body
            )
        except asyncio.CancelledError:
            if self._prefilled:
                self.egress.background.start(self._release(self._prefilled))
            raise

    async def pass_on_withheld(self, error: RequestError) -> RequestError:
        """Ends with the last reply that a backend gave, if that says more than `error`."""
        if (running := self._withheld) is None or not (withheld := running.relay.error):
            return error
        if not (error.is_unavailable or error == withheld):
            return error
        if self.client.status is None or running.relay.is_stream:
            self._withheld = None
            running.relay.go_on()
            return await self._run(running) or withheld
        if self.client.has_begun:
            return error
        # After a heartbeat, an error can reach the client only as an event.
        return in_backends_words(withheld, await running.relay.error_body())

    async def follow_in_background(self, call: Call) -> RequestError | None:
        """Waits for the end of a response that its backend has only accepted so far."""
        config, headers = self.egress.config, self.http.headers
        names = (
            ()
            if config.keeps_credentials or call.lease.backend.is_hosted
            else ("authorization", "x-api-key")
        )
        return await background.follow(
            self.egress.fleet.server_of(call.lease.backend).endpoint,
            self.lifecycle.timeline.answer,
            {name: headers[name] for name in names if name in headers},
            config.timeouts.whole_reply_s,
        )

    def close(self) -> None:
        """Ends the replies that were set aside."""
        for running in self._paused, self._withheld:
            if running:
                running.relay.close()
                self._let_go(running)
        self._paused = self._withheld = None

    # The call whose reply goes to the client.

    def _first_body(self, server: Server) -> bytes:
        """The body of a first call. It asks for token ids only where they are of use."""
        if not self.resumable:
            return self.intake.body
        obstacle = obstacle_on(server.endpoint, self.lifecycle.timeline.model)
        self.resumable.backend_obstacle = obstacle
        return self.intake.body if obstacle else self.resumable.body

    async def _answer(
        self, server: Server, body: bytes, rest: Continuation | None = None
    ) -> RequestError | None:
        path, editors = rest.path if rest else None, list[Filter]()
        if self._asks_for_usage(server):
            body, editors = with_usage(body) or body, [UsageHider()]
        if isinstance(sent := self._body_for(server, body, path), RequestError):
            return sent
        if isinstance(connection := await self._connect(server), RequestError):
            return connection
        resumable, egress, self._prefilled = self.resumable, self.egress, None
        if ids := self.intake.response_ids:
            editors.append(IdSealer(ids, place_of(server), self.intake.known_ids))
        job = RelayJob(
            self.route,
            self.lifecycle.timeline,
            egress.config.timeouts,
            egress.clock,
            self._on_first_token,
            [rest.splice] if rest else (),
            resumable.transcript if resumable and not resumable.backend_obstacle else None,
            editors,
            lambda: server.endpoint.tokens_counted_at if _MAY_HIDE_TOKENS.search(body) else 0.0,
            egress.lag_s,
            server.backend.is_hosted,
        )
        relay = Relay(job, connection, self.client)
        connection.send(self._head(server, sent, path), sent, relay)
        return await self._run(_Running(relay, server, connection))

    def _asks_for_usage(self, server: Server) -> bool:
        """Whether to ask for the usage that the client did not, which it then must not see."""
        if self.resumable and self.resumable.adds_usage and not self.resumable.backend_obstacle:
            return True
        if (is_wanted := self.egress.config.tracing.ask_for_usage) is None:
            is_wanted = server.endpoint.gives_usage_on_request
        return is_wanted and self.intake.lacks_usage

    def _on_first_token(self) -> None:
        if self._paused or self._withheld:
            self.close()
        self.lifecycle.note_first_token()

    def _move(self) -> None:
        """Leaves a backend that is being drained, if another can take the request over."""
        self.lifecycle.has_replied = self.client.has_begun
        if self._relay and not self._paused and self.lifecycle.can_move():
            self._relay.leave()

    async def _run(self, running: _Running) -> RequestError | None:
        relay, server, timeline = running.relay, running.server, self.lifecycle.timeline
        self._relay = relay
        server.health.movers.add(self._move)
        try:
            error = await relay.run()
        except BaseException:
            self.result_if_cancelled = relay.error
            raise
        finally:
            # The relay refers back to this object, and the cycle would keep the body in memory.
            self._relay, self._ended_between_events = None, relay.can_add_event
            self.lifecycle.has_replied = self.client.has_begun
            self._set_aside_or_end(running)
        if error is None and timeline.answer.prompt_tokens is None:
            self.egress.fleet.sample_prompt(server, timeline.model, self.intake.sample)
        elif error and error.status == HTTPStatus.NOT_FOUND and self.intake.request.model:
            self.egress.fleet.note_not_found(server)
        return error

    def _set_aside_or_end(self, running: _Running) -> None:
        if running.relay.is_set_aside and running.relay.error is errors.DRAINED:
            self._paused = running
            return
        if running.relay.is_set_aside:
            earlier, self._withheld = self._withheld, running
            if earlier:
                earlier.relay.close()
                self._let_go(earlier)
        self._let_go(running)

    def _let_go(self, running: _Running) -> None:
        """Gives the connection back, once the relay has no more use for it."""
        running.server.health.movers.discard(self._move)
        if running.connection and running.relay.is_read:
            running.server.pool.put_back(running.connection)
            running.connection = None

    # The rest of an answer that broke off.

    async def _resume(
        self, call: Call, server: Server, resumable: Resumable
    ) -> RequestError | None:
        if not self.can_continue_on(server.backend):  # it has joined the fleet since the break
            return errors.NOT_CONTINUED
        context_tokens = server.backend.context_tokens.get(call.lease.request.model)
        try:
            rest = await resumable.continuation(partial(self._ask, server), context_tokens)
        except _CallError as failed:
            return failed.error
        except CannotResume as obstacle:
            resumable.rule_out(str(obstacle))
            return errors.NOT_CONTINUED
        error = await self._answer(server, rest.body if rest else resumable.body, rest)
        if error is errors.NOT_CONTINUED:
            resumable.rule_out(
                "parser" if rest and rest.splice.has_our_ids else "token_ids_ignored"
            )
        return error

    async def _ask(self, server: Server, path: str, question: Json) -> Any:
        reply, timeout_s = WholeCall(), self.egress.config.timeouts.first_byte_s
        error = await self._fetch(server, msgspec.json.encode(question), reply, timeout_s, path)
        if error and error.outcome is not Outcome.CLIENT_ERROR:
            raise _CallError(error)
        return None if error else msgspec.json.decode(reply.body)

    # The prefill of a disaggregated request.

    async def _prefill(self, call: Call, server: Server, decoder: Server) -> RequestError | None:
        handshake, reply = Handshake(self._first_body(decoder)), WholeCall()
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
        if isinstance(sent := self._body_for(server, body, path), RequestError):
            return sent
        if isinstance(connection := await self._connect(server), RequestError):
            return connection
        try:
            return await reply.run(connection, self._head(server, sent, path), sent, timeout_s)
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

    def _body_for(self, server: Server, body: bytes, path: str | None) -> bytes | RequestError:
        """The body with the name by which this server knows the model, and the tenant's salt."""
        request, kind = self.lifecycle.request, server.endpoint.kind
        assert request
        runs_model = not path.endswith("tokenize") if path else self.route.runs_model
        path, name = path or self.route.path, request.model
        if name and kind and (adapter := server.endpoint.models.adapter_named(name)):
            name = adapter
            if kind.adapter_routes is not None:
                is_chosen_apart = self.route.takes_tokens and b'"lora_path"' in body
                if runs_model and not (path in kind.adapter_routes or is_chosen_apart):
                    return errors.ADAPTER_IGNORED
                name = server.endpoint.models.with_base(adapter)
        if name and name != (asked := request.alias or self.intake.request.model or name):
            if isinstance(named := with_model(body, asked, name), RequestError):
                return named
            body = named
        if server.backend.is_hosted:
            return without_engine_fields(body, self.route.api is Api.ANTHROPIC)
        if self.intake.salt and runs_model:
            is_forced = self.egress.config.auth.cache_salt_per_tenant and self.route.operation
            if is_forced or (kind and path.startswith(kind.salted_routes)):
                return with_cache_salt(body, self.intake.salt)
        return body

    def _head(self, server: Server, body: bytes, path: str | None) -> bytes:
        query = "" if server.backend.is_hosted else self.http.rel_url.raw_query_string
        target = path or (f"{self.intake.path}?{query}" if query else self.intake.path)
        own = self.own_request_headers
        return request_head(self.http, server, len(body), own, self.egress.config, target)
