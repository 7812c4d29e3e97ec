"""The JSON replies of the admin routes."""

from typing import Any

import msgspec
from aiohttp import web

from proxy.protocol.error_replies import error_response
from proxy.protocol.errors import RequestError
from proxy.protocol.routes import Api

Json = dict[str, Any]


def json_reply(content: object) -> web.Response:
    return web.Response(body=msgspec.json.encode(content), content_type="application/json")


def error_reply(error: RequestError) -> web.Response:
    return error_response(error, Api.OPENAI, {})
