"""Follows a background response to its end, so that it is counted once and by its true usage."""

import asyncio
from collections.abc import Mapping
from http import HTTPStatus
from urllib.parse import quote

from backends.endpoint import CALL_ERRORS, Endpoint
from proxy.protocol import errors
from proxy.protocol.errors import RequestError
from proxy.relay.usage import note_whole_reply
from tracing.timeline import Answer

_FIRST_PAUSE_S, _MAX_PAUSE_S = 0.05, 2.0
_MAX_FAILED_POLLS = 5
_MAX_REPLY_BYTES = 32 << 20


def is_unfinished(answer: Answer) -> bool:
    return answer.id is not None and answer.finish_reasons in (["queued"], ["in_progress"])


async def follow(
    endpoint: Endpoint, answer: Answer, credentials: Mapping[str, str], limit_s: float
) -> RequestError | None:
    """Asks for the response until it has ended, and notes its usage in `answer`."""
    path, pause_s, num_failures = (
        f"/v1/responses/{quote(answer.id or '', safe='')}",
        _FIRST_PAUSE_S,
        0,
    )
    while is_unfinished(answer):
        if (limit_s := limit_s - pause_s) < 0:
            return errors.REPLY_TIMEOUT
        await asyncio.sleep(pause_s)
        pause_s = min(1.5 * pause_s, _MAX_PAUSE_S)
        try:
            status, body = await endpoint.call(path, None, credentials, max_bytes=_MAX_REPLY_BYTES)
        except CALL_ERRORS:
            status, body = HTTPStatus.BAD_GATEWAY, b""
        if status == HTTPStatus.NOT_FOUND:  # it was deleted, or its engine has restarted
            return errors.ABORTED
        if status == HTTPStatus.OK:
            answer.finish_reasons, num_failures = [], 0
            note_whole_reply(answer, body)
        elif (num_failures := num_failures + 1) == _MAX_FAILED_POLLS:
            return errors.ABORTED
    if answer.finish_reasons == ["cancelled"]:
        return errors.CLIENT_LEFT
    return errors.ABORTED if answer.is_aborted else None
