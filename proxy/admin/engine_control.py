"""Sends a control request, such as a weight update or a cache flush, to a model's backends."""

import asyncio
import contextlib
import logging
from http import HTTPStatus
from typing import NamedTuple

import aiohttp
import msgspec
from aiohttp import web

from backends.endpoint import CALL_ERRORS, Endpoint, describe_error
from proxy.admin.state import ProxyState, error_reply
from proxy.config.schema import Config
from proxy.ingress.ingress import read_body
from proxy.ingress.model_names import not_found
from proxy.ingress.throttles import Buffer
from proxy.protocol.errors import RequestError, bad_request
from tracing.timeline import Outcome

log = logging.getLogger("tokenlane")

_RESETS_CACHE = ("/reset_prefix_cache", "/flush_cache", "/update_weights")
_FOR_ONE_MODEL = ("weight", "lora")
_MAX_SHOWN_BYTES = 1000
_FAILED = RequestError("control_failed", 502, Outcome.BACKEND_ERROR, "A backend failed.")
_NO_MODEL = bad_request(
    "invalid_model", "The backends serve different models, so name one with `?model=`."
)


class _Fields(msgspec.Struct):
    """The keys that are read from a request or a reply, if it is a JSON object."""

    model: str | None = None
    success: bool = True

    @classmethod
    def of(cls, body: bytes) -> "_Fields":
        with contextlib.suppress(ValueError, RecursionError):
            return msgspec.json.decode(body, type=cls)
        return cls()


class _Result(NamedTuple):
    backend: str
    status: int | None
    body: bytes
    """The backend's reply, or why there is none."""

    @property
    def is_ok(self) -> bool:
        # Engines report some failures with status 200.
        return 200 <= (self.status or 0) < 300 and _Fields.of(self.body).success


async def control_engines(request: web.Request, state: ProxyState, config: Config) -> web.Response:
    """Answers as the first backend did if all have succeeded, and else lists every result."""
    buffer = Buffer(state.body_memory)
    try:
        if isinstance(parts := await read_body(request, config, buffer), RequestError):
            return error_reply(parts)
        body = b"".join(parts)
        model = request.query.get("model") or _Fields.of(body).model
        if isinstance(endpoints := _endpoints_for(model, request.path, state), RequestError):
            return error_reply(endpoints)
        # A client that leaves must not leave half of the fleet on other weights.
        calls = [_call(each, request, body, state, config) for each in endpoints]
        results = await asyncio.shield(asyncio.gather(*calls))
    finally:
        buffer.release()
    if failed := [each.backend for each in results if not each.is_ok]:
        message = f"{request.path} failed on {len(failed)} of {len(results)}: {', '.join(failed)}."
        error = {"message": message, "type": "server_error", "code": _FAILED.code}
        backends = [
            {"name": name, "success": name not in failed, "status": status, "reply": _shown(reply)}
            for name, status, reply in results
        ]
        content = {"success": False, "error": error, "backends": backends}
        return web.json_response(content, status=_FAILED.status)
    _, status, reply = results[0]
    kind = "application/json" if reply.startswith((b"{", b"[")) else "text/plain"
    return web.Response(status=status or HTTPStatus.OK, body=reply, content_type=kind)


def _endpoints_for(
    model: str | None, path: str, state: ProxyState
) -> list[Endpoint] | RequestError:
    """The model's backends, including those that are down, asleep or drained."""
    endpoints = [
        each
        for each in state.fleet.endpoints
        if not each.settings.hosted and each.servers[0].backend.serves(model)
    ]
    if not endpoints:
        return not_found(model, state.fleet.model_names, None)
    lists = [each.models.accepted for each in endpoints if each.models.accepted]
    is_mixed = bool(lists) and not frozenset.intersection(*lists)
    return _NO_MODEL if is_mixed and any(word in path for word in _FOR_ONE_MODEL) else endpoints


async def _call(
    endpoint: Endpoint, request: web.Request, body: bytes, state: ProxyState, config: Config
) -> _Result:
    target = request.rel_url.without_query_params("model").raw_path_qs
    kind = request.headers.get("content-type", "application/json")
    data = aiohttp.BytesPayload(body, content_type=kind) if body else None
    try:
        status, reply = await endpoint.call(
            target, data=data, method=request.method, timeout_s=config.timeouts.whole_reply_s
        )
        result = _Result(endpoint.name, status, reply)
    except CALL_ERRORS as error:
        result = _Result(endpoint.name, None, describe_error(error).encode())
    if not result.is_ok:
        log.warning("%s failed on %s, with status %s", request.path, endpoint.name, result.status)
    elif request.path.startswith(_RESETS_CACHE):
        state.forget_cache(endpoint.name)
    return result


def _shown(reply: bytes) -> str:
    return reply[:_MAX_SHOWN_BYTES].decode(errors="replace")
