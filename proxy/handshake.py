"""vLLM's two-step `kv_transfer_params` handshake, by which a prefill is handed to a decoder."""

import asyncio
from typing import Any

import msgspec

from backends.connection import Connection, Headers
from proxy import problems
from proxy.problems import Problem, bad_request
from proxy.routes import Api, Route
from proxy.usage import note_whole_reply
from tracing.timeline import Answer

_PARAMS = "kv_transfer_params"
_EXTRA_ARGUMENTS = "vllm_xargs"  # vLLM reads the parameters from here too
# A decoder has no logits for the prompt, and each beam would pull it again.
_NEED_ONE_BACKEND = ("echo", "prompt_logprobs", "use_beam_search")
# A split body is edited on the event loop.
_MAX_SPLIT_BYTES = 8 << 20
_MAX_REPLY_BYTES = 16 << 20
_FOR_REMOTE_DECODE = {
    "do_remote_decode": True,
    "do_remote_prefill": False,
    **dict.fromkeys(["remote_engine_id", "remote_block_ids", "remote_host", "remote_port"]),
}

_Fields = dict[str, msgspec.Raw]


def can_split(route: Route, body: dict[str, Any], size_bytes: int) -> bool:
    return (
        route.generates
        and route.api is Api.OPENAI
        and size_bytes <= _MAX_SPLIT_BYTES
        and all(body.get(name) is None or body[name] is False for name in _NEED_ONE_BACKEND)
    )


def has_own_params(body: dict[str, Any]) -> bool:
    """A client's would have a backend connect to any host, or pin its blocks."""
    extra = body.get(_EXTRA_ARGUMENTS)
    return _PARAMS in body or (isinstance(extra, dict) and _PARAMS in extra)


def without_params(body: bytes) -> bytes | Problem:
    try:
        fields: dict[str, Any] = msgspec.json.decode(body, type=_Fields)
        fields.pop(_PARAMS, None)
        if bytes(extra := fields.get(_EXTRA_ARGUMENTS, b"")).startswith(b"{"):
            fields[_EXTRA_ARGUMENTS] = msgspec.json.decode(extra, type=_Fields)
            fields[_EXTRA_ARGUMENTS].pop(_PARAMS, None)
    except (ValueError, RecursionError) as error:
        return bad_request("invalid_json", f"The body is not a strict JSON object: {error}.")
    return msgspec.json.encode(fields)


class Handshake:
    def __init__(self, body: bytes) -> None:
        self._fields = msgspec.json.decode(body, type=_Fields)
        self._status, self._reply = 0, bytearray()
        self._ended: asyncio.Future[Problem | None] = asyncio.get_running_loop().create_future()

    def prefill_body(self) -> bytes:
        fields: dict[str, object] = {**self._fields, "stream": False, _PARAMS: _FOR_REMOTE_DECODE}
        fields |= {"max_tokens": 1, "min_tokens": 1}
        if "max_completion_tokens" in fields:
            fields["max_completion_tokens"] = 1
        fields.pop("stream_options", None)
        return msgspec.json.encode(fields)

    async def prefill(
        self, connection: Connection, head: bytes, body: bytes, timeout_s: float, answer: Answer
    ) -> bytes | Problem:
        """The body for the decoder. What the prefill's reply tells goes into `answer`."""
        self._connection = connection
        connection.send(head, body, self)
        try:
            async with asyncio.timeout(timeout_s):
                problem = await self._ended or problems.from_backend_status(self._status)
        except TimeoutError:
            problem = problems.FIRST_BYTE_TIMEOUT
        if problem:
            return problem
        try:
            params = msgspec.json.decode(self._reply, type=_Fields)[_PARAMS]
        except (ValueError, KeyError, RecursionError):
            return problems.NO_HANDOVER
        if not bytes(params).startswith(b"{"):
            return problems.NO_HANDOVER
        note_whole_reply(answer, bytes(self._reply))
        return msgspec.json.encode({**self._fields, _PARAMS: params})

    # Called by the connection.

    def on_head(self, status: int, headers: Headers) -> None:
        self._status = status

    def on_body(self, data: bytes, now: float) -> None:
        self._reply += data
        if len(self._reply) > _MAX_REPLY_BYTES:
            self._connection.close()
            self._end(problems.NO_HANDOVER)

    def on_end(self) -> None:
        self._end(None)

    def on_broken(self) -> None:
        self._end(problems.STALE_SOCKET if self._connection.was_stale else problems.BROKEN)

    def _end(self, problem: Problem | None) -> None:
        if not self._ended.done():
            self._ended.set_result(problem)
