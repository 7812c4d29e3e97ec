"""A stand-in for vLLM that costs next to nothing: it sends events of vLLM's shape on a timer."""

import asyncio
import json
from typing import cast

import httptools

STEP_S = 0.025

_WORDS = (" the", " lighthouse", ",", " stood", " on", " a", " rock", ".\n", ' "', " and")
_STREAM_HEAD = (
    b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
)
_PAGES = {
    b"/health": b"",
    b"/v1/traces": b"",
    b"/v1/models": b'{"object":"list","data":[{"id":"bench","object":"model","owned_by":"vllm"}]}',
}


def _chunk(data: bytes) -> bytes:
    return b"%x\r\n%b\r\n" % (len(data), data)


def _event(delta: dict[str, str], finish_reason: str | None = None) -> bytes:
    choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish_reason}
    fields = {"id": "chatcmpl-5f1c0b7e9a2d4c63", "object": "chat.completion.chunk", "created": 1}
    text = json.dumps(fields | {"model": "bench", "choices": [choice]}, separators=(",", ":"))
    return _chunk(f"data: {text}\n\n".encode())


_OPENING = _STREAM_HEAD + _event({"role": "assistant", "content": ""})
_TOKENS = [_event({"content": word}) for word in _WORDS]
_CLOSING = _event({}, "length") + _chunk(b"data: [DONE]\n\n") + _chunk(b"")


class PacedServer:
    """Answers with `max_tokens` tokens, the first at once. It also takes OTLP, and counts it."""

    def __init__(self) -> None:
        self.tokens_left: dict[asyncio.Transport, int] = {}
        self.span_bytes = 0

    async def listen(self) -> asyncio.Server:
        loop = asyncio.get_running_loop()
        return await loop.create_server(lambda: _Connection(self), "127.0.0.1", 0, backlog=1024)

    async def run(self) -> None:
        while True:
            await asyncio.sleep(STEP_S)
            for transport, num_left in list(self.tokens_left.items()):
                self.step(transport, num_left)

    def step(self, transport: asyncio.Transport, num_left: int, before: bytes = b"") -> None:
        token = before + _TOKENS[num_left % len(_TOKENS)]
        if num_left > 1:
            self.tokens_left[transport] = num_left - 1
            transport.write(token)
        else:
            self.tokens_left.pop(transport, None)
            transport.write(token + _CLOSING)


class _Connection(asyncio.Protocol):
    def __init__(self, server: PacedServer) -> None:
        self._server = server
        self._parser = httptools.HttpRequestParser(self)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, error: Exception | None) -> None:
        self._server.tokens_left.pop(self._transport, None)

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_message_begin(self) -> None:
        self._path, self._body = b"", bytearray()

    def on_url(self, part: bytes) -> None:
        self._path += part

    def on_body(self, part: bytes) -> None:
        self._body += part

    def on_message_complete(self) -> None:
        if self._path == b"/v1/chat/completions":
            request = json.loads(self._body)
            num_tokens = request.get("max_tokens") or request["max_completion_tokens"]
            self._server.step(self._transport, num_tokens, before=_OPENING)
            return
        if self._path == b"/v1/traces":
            self._server.span_bytes += len(self._body)
        status, page = (
            b"200 OK" if self._path in _PAGES else b"404 Not Found",
            _PAGES.get(self._path, b""),
        )
        head = b"HTTP/1.1 %b\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n"
        self._transport.write(head % (status, len(page)) + page)
