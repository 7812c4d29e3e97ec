"""Takes a request in: reads it, looks at it, and turns away what no backend could serve."""

from typing import NamedTuple

from aiohttp import web

from backends.server import Server
from policies.request import Request
from proxy import problems
from proxy.exact_counts import ask_for_usage
from proxy.inspection import inspect
from proxy.problems import Problem, bad_request
from proxy.routes import Api, Route, stored_response_id
from proxy.service import Service
from tracing.timeline import Timeline


class Intake(NamedTuple):
    request: Request
    body: bytes
    """As the backend is to get it."""
    hides_usage: bool
    sample: bytes
    owner: Server | None
    """The backend that holds the stored response which the request refers to."""


async def take_in(
    service: Service, http: web.BaseRequest, route: Route, timeline: Timeline
) -> Intake | Problem:
    if service.is_draining:
        return problems.SHUTDOWN
    body = await _read_body(http, service.config.limits.max_body_mb)
    if isinstance(body, Problem):
        return body
    timeline.upload_s = service.clock() - timeline.arrived_at
    look = inspect(route, body, http.headers, timeline.arrived_at)
    if isinstance(look, Problem):
        return look
    request = look.request
    timeline.model, timeline.streamed = request.model, request.streamed
    timeline.max_tokens, timeline.num_choices = request.max_tokens, request.num_choices

    if not service.fleet.serves(request.model):
        await service.fleet.search_for_models()
        if not service.fleet.serves(request.model):
            return problems.model_not_found(request.model)

    stored_id = stored_response_id(http.path) or look.previous_response_id
    owner = service.response_owners.get(stored_id) if stored_id else None
    # The other APIs put usage in every stream.
    may_lack_usage = request.streamed and route.generates and route.api is Api.OPENAI
    edited = may_lack_usage and service.config.tracing.exact_token_counts and ask_for_usage(body)
    return Intake(
        request,
        edited or body,
        hides_usage=bool(edited),
        sample=look.sample,
        owner=owner if owner in service.fleet.monitors else None,
    )


async def _read_body(request: web.BaseRequest, max_mb: float) -> bytes | Problem:
    """The limit holds for the body as decompressed."""
    parts: list[bytes] = []
    size_bytes, max_bytes = 0, max_mb * 2**20
    try:
        while max(size_bytes, request.content_length or 0) <= max_bytes:
            if not (part := await request.content.readany()):
                return b"".join(parts)
            parts.append(part)
            size_bytes += len(part)
    except web.RequestPayloadError:
        return bad_request("invalid_body", "The body does not match its encoding or its framing.")
    return bad_request("body_too_large", f"The body is over the limit of {max_mb:g} MiB.", 413)
