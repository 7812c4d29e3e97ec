"""Takes a request in: reads it, looks at it, and turns away what no backend could serve."""

import asyncio
from typing import NamedTuple

from aiohttp import web
from msgspec.structs import replace

from backends.server import Server
from policies.api.request import Request, Tenant
from proxy.config.schema import Config
from proxy.ingress.body_memory import Buffer
from proxy.ingress.preparation import Order
from proxy.ingress.routes import Route, stored_response_id
from proxy.ingress.tokenizing import with_tokens
from proxy.lifecycle import errors
from proxy.lifecycle.errors import RequestError, bad_request
from proxy.server.service import Service
from tracing.timeline import Timeline

_UNKNOWN_RESPONSE = bad_request("response_not_found", "No stored response has that id.", 404)
_BODY_TIMEOUT = bad_request("request_body_timeout", "The body came too slowly.", 408)
_INVALID_BODY = bad_request("invalid_body", "The body does not match its encoding or its framing.")
_TOO_LARGE = bad_request("body_too_large", "The body is too large.", 413)


class Intake(NamedTuple):
    request: Request
    body: bytes
    """As the backend is to get it."""
    hides_usage: bool
    sample: bytes
    owner: Server | None
    """The backend that holds the stored response which the request refers to."""


async def take_in(
    service: Service,
    http: web.BaseRequest,
    route: Route,
    tenant: Tenant,
    timeline: Timeline,
    buffer: Buffer,
) -> Intake | RequestError:
    config = service.config
    parts = await _read_body(http, config, buffer)
    if isinstance(parts, RequestError):
        return parts
    timeline.upload_s = service.clock() - timeline.arrived_at
    salt_for = (tenant.name or "") if config.auth.cache_salt_per_tenant else None
    wants_usage, wants_tokens = config.tracing.ask_for_usage, bool(service.fleet.feeds)
    order = Order(route, timeline.arrived_at, salt_for, wants_usage, wants_tokens)
    prepared = await service.preparer.prepare(order, parts)
    if isinstance(prepared, RequestError):
        return prepared
    look = prepared.look
    request = replace(look.request, headers=http.headers, tenant=tenant)
    timeline.model, timeline.streamed = request.model, request.streamed
    timeline.max_tokens, timeline.num_choices = request.max_tokens, request.num_choices

    if not service.fleet.serves(request.model):
        await service.fleet.search_for_models()
        if not service.fleet.serves(request.model):
            return errors.model_not_found(request.model)

    stored_id = stored_response_id(http.path) or look.previous_response_id
    stored = await service.find_owner(stored_id) if stored_id else None
    if stored and stored.tenant_name != tenant.name:
        return _UNKNOWN_RESPONSE
    owner = service.server_named(stored.backend) if stored else None
    if wants_tokens and route.operation:
        request = await with_tokens(service, request, look.token_query)
        timeline.tokenize_s = request.tokenized.took_s if request.tokenized else 0.0
    return Intake(request, prepared.body, prepared.hides_usage, look.sample, owner)


async def _read_body(
    http: web.BaseRequest, config: Config, buffer: Buffer
) -> list[bytes] | RequestError:
    if http.content.is_eof():  # all here already, which is the usual case and needs no timer
        return await _read_parts(http, config, buffer)
    try:
        async with asyncio.timeout(limit_s := config.timeouts.request_body_s):
            return await _read_parts(http, config, buffer)
    except TimeoutError:
        return _BODY_TIMEOUT.saying(f"The body took over {limit_s:g} s to arrive.")


async def _read_parts(
    http: web.BaseRequest, config: Config, buffer: Buffer
) -> list[bytes] | RequestError:
    """The limits hold for the body as decompressed."""
    parts: list[bytes] = []
    max_mb = config.limits.max_body_mb
    try:
        while max(buffer.size_bytes, http.content_length or 0) <= max_mb * 2**20:
            if not (part := await http.content.readany()):
                return parts
            parts.append(part)
            if not buffer.grow(len(part), config.limits.max_buffered_mb):
                return errors.OUT_OF_BUFFER
    except web.RequestPayloadError:
        return _INVALID_BODY
    return _TOO_LARGE.saying(f"The body is over the limit of {max_mb:g} MiB.")
