"""Takes a request in: reads it, looks at it, and turns away what no backend could serve."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from urllib.parse import quote

from aiohttp import web
from msgspec.structs import replace

from backends.adapters import SGLANG, VLLM
from backends.fleet import Fleet
from policies.api import Refusal, Request, Tenant
from policies.scheduler.waits import Ticket
from proxy.config.schema import Config
from proxy.config.setup import Setup
from proxy.ingress.inspection import BodyOptions
from proxy.ingress.model_names import not_found, resolved
from proxy.ingress.preparation import PreparedBody, Preparer
from proxy.ingress.throttles import Buffer, Pacer
from proxy.ingress.token_ids import TokenQuery, tokenize
from proxy.protocol import errors
from proxy.protocol.body_edits import with_model
from proxy.protocol.errors import RequestError, bad_request
from proxy.protocol.intake import Intake
from proxy.protocol.response_ids import ResponseIds, server_at
from proxy.protocol.routes import Api, Route, stored_response_id
from tracing.loop_watch import fair_timeout
from tracing.timeline import Timeline

_PARTS_PER_TURN = 4
_REVOKED = Refusal(
    "invalid_api_key", "The API key was revoked while the request waited.", 401, None
)
_BODY_TIMEOUT = bad_request("request_body_timeout", "The body came too slowly.", 408)
_INVALID_BODY = bad_request("invalid_body", "The body does not match its encoding or its framing.")
_TOO_LARGE = bad_request("body_too_large", "The body is too large.", 413)


@dataclass(frozen=True)
class Ingress:
    setup: Setup
    fleet: Fleet
    preparer: Preparer
    pacer: Pacer
    clock: Callable[[], float]

    async def take_in(
        self,
        http: web.BaseRequest,
        route: Route,
        tenant: Tenant,
        timeline: Timeline,
        buffer: Buffer,
    ) -> Intake | RequestError:
        if isinstance(parts := await read_body(http, self.setup.config, buffer), RequestError):
            return parts
        timeline.upload_s = self.clock() - timeline.arrived_at
        await self.pacer.wait_for_turn()
        options = self._body_options(http, route, tenant, timeline.arrived_at)
        if isinstance(prepared := await self.preparer.prepare(options, parts), RequestError):
            return prepared
        inspection = prepared.inspection
        request = replace(
            inspection.request, id=timeline.request_id, headers=http.headers, tenant=tenant
        )
        timeline.model, timeline.streamed = request.model, request.streamed
        timeline.max_tokens, timeline.num_choices = request.max_tokens, request.num_choices

        salt = None if inspection.has_own_salt else inspection.salt
        intake = Intake(
            request, prepared.body, inspection.lacks_usage, inspection.sample, http.path, salt
        )
        if error := await self._check_model(request, is_reading=http.method != "POST" or not parts):
            return replace(intake, error=error)
        if options.response_ids:
            intake = self._with_stored_response(intake, route, prepared, options.response_ids)
        request = resolved(request, self.setup.rules, intake.only)
        intake = replace(intake, request=request)
        if options.wants_tokens:
            timeout_s = self.setup.config.prefix_index.tokenize_timeout_ms / 1000
            feeds = self.fleet.feeds.values()
            query = _for_model(inspection.token_query, request)
            if found := await tokenize(request, query, feeds, timeout_s, self.clock):
                timeline.tokenize_s = found.took_s
                intake = replace(intake, request=replace(request, tokenized=found))
        return intake

    def _body_options(
        self, http: web.BaseRequest, route: Route, tenant: Tenant, arrived_at: float
    ) -> BodyOptions:
        setup, is_anthropic = self.setup, route.api is Api.ANTHROPIC
        content_type = "" if route.operation else http.headers.get("content-type", "")
        is_stored = route.path.startswith("/v1/responses")
        return BodyOptions(
            route,
            arrived_at,
            salt_secret=setup.tenants.cache_salt(tenant),
            wants_tokens=bool(self.fleet.feeds and route.operation),
            fields=setup.rules.body_fields,
            form_type=content_type if content_type.lower().startswith("multipart/") else None,
            keeps_billing_line=is_anthropic and self.fleet.has_only(SGLANG),
            is_of_tenant=setup.config.has_tenants,
            may_yield=setup.config.has_tenants and self.fleet.has_only(VLLM),
            response_ids=setup.tenants.response_ids(tenant, http.headers) if is_stored else None,
        )

    def _with_stored_response(
        self, intake: Intake, route: Route, prepared: PreparedBody, ids: ResponseIds
    ) -> Intake:
        """Ties the request to the backend of the stored response that it names, if it names one."""
        given, stored = prepared.inspection.previous_response_id, prepared.previous
        if in_path := stored_response_id(route, intake.path):
            if isinstance(found := ids.from_client(in_path), RequestError):
                return replace(intake, error=found)
            given, stored = in_path, found
            intake = replace(intake, path=route.path.format(id=quote(found.id, safe="")))
        if given and stored:
            server = server_at(stored.place, self.fleet.servers)
            intake = replace(intake, known_ids={stored.id: given}, only=server and server.backend)
        return (
            replace(intake, response_ids=ids)
            if stored or prepared.inspection.may_be_stored
            else intake
        )

    async def _check_model(self, request: Request, is_reading: bool) -> RequestError | None:
        """The error for a model that is not served, or that the tenant may not use.

        A tenant that is kept to some models must name one, except to read what it stored.
        """
        model, aliases, fleet = request.model, self.setup.rules.aliases, self.fleet
        allowed = self.setup.tenants.models.get(request.tenant.name or "")
        with_hosted = request.tenant.name not in self.setup.rules.local_tenants
        if allowed is None or model in allowed or (is_reading and model is None):
            if model in aliases or fleet.serves(model, with_hosted):
                return None
            await fleet.search_for_models()
            if fleet.serves(model, with_hosted):
                return None
        names = [name for name in fleet.model_names if with_hosted or fleet.serves(name, False)]
        return not_found(model, [*aliases, *names], allowed)


def _for_model(query: TokenQuery | None, request: Request) -> TokenQuery | None:
    """The question for /tokenize, which does not know aliases."""
    if not (query and query.question and request.alias and request.model):
        return query
    question = with_model(query.question, request.alias, request.model)
    return None if isinstance(question, RequestError) else query._replace(question=question)


def reviewed(setup: Setup, ticket: Ticket) -> Request | Refusal:
    """What becomes of a waiting request that was taken in under an earlier config."""
    request, tenant = ticket.request, setup.tenants.identify(ticket.request.headers)
    if isinstance(tenant, RequestError) or tenant.name != request.tenant.name:
        return _REVOKED
    name, allowed = request.alias or request.model, setup.tenants.models.get(tenant.name or "")
    if name and allowed and name not in allowed:
        error = not_found(name, allowed, allowed)
        return Refusal(error.code, error.message, error.status, None)
    request, aliases = replace(request, tenant=tenant), setup.rules.aliases
    if name and name in aliases and aliases[name] != ticket.rules.aliases.get(name):
        return resolved(replace(request, model=name, tokenized=None), setup.rules, ticket.only)
    return request


async def read_body(
    http: web.BaseRequest, config: Config, buffer: Buffer
) -> list[bytes] | RequestError:
    if http.content.is_eof():  # all here already, which is the usual case and needs no timer
        return await _read_parts(http, config, buffer)
    try:
        async with fair_timeout(limit_s := config.timeouts.request_body_s):
            return await _read_parts(http, config, buffer)
    except TimeoutError:
        return _BODY_TIMEOUT.saying(f"The body took over {limit_s:g} s to arrive.")


async def _read_parts(
    http: web.BaseRequest, config: Config, buffer: Buffer
) -> list[bytes] | RequestError:
    """Reads the body. The size limits apply to it as decompressed."""
    parts: list[bytes] = []
    max_mb = config.limits.max_body_mb
    try:
        while max(buffer.size_bytes, http.content_length or 0) <= max_mb * 2**20:
            if not (part := await http.content.readany()):
                return parts
            parts.append(part)
            if not buffer.grow(len(part), config.limits.max_buffered_mb):
                return errors.OUT_OF_BUFFER
            if len(parts) % _PARTS_PER_TURN == 0:  # a compressed body never has to wait for more
                await asyncio.sleep(0)
    except web.RequestPayloadError:
        return _INVALID_BODY
    return _TOO_LARGE.saying(f"The body is over the limit of {max_mb:g} MiB.")
