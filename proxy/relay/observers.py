"""Reads a stream's events as they pass: which are tokens, and whether the answer is whole.

An event that cannot be read is relayed all the same.
"""

import re
from typing import Any

import msgspec
from msgspec import Struct

from proxy.protocol.errors import RequestError, from_backend_status
from proxy.protocol.routes import Api
from proxy.protocol.sse import Fragment, ends_event, event_data
from proxy.relay import usage
from proxy.relay.filters import Filter
from proxy.relay.usage import ReplySummary
from tracing.timeline import Answer

_UNREADABLE = (ValueError, RecursionError)
_STATUS_BY_ERROR_TYPE = {
    "invalid_request_error": 400,
    "BadRequestError": 400,
    "rate_limit_error": 429,
    "overloaded_error": 503,
}


class Observer(Filter):
    has_begun = False
    """Whether the stream is past the events that only announce an answer."""
    has_comment = has_tool_call = _lacks_a_reason = False
    has_ended = False
    """Whether the API's closing event has come."""
    failure: RequestError | None = None
    """The error that an event has reported."""
    last_token: bytes | None = None
    """The last event, if it held a token."""

    def __init__(self, answer: Answer, num_choices: int) -> None:
        self.answer = answer
        self.num_choices = num_choices

    def feed(self, events: list[bytes], now: float) -> list[bytes]:
        for event in events:
            self.last_token = event if self.read(event, now) else None
        return events

    @property
    def is_aborted(self) -> bool:
        return self._lacks_a_reason or self.answer.is_aborted

    @property
    def is_whole(self) -> bool:
        """Whether the stream may end here."""
        return self.has_ended

    def read(self, event: bytes, now: float) -> bool:
        """Returns whether the event held a token."""
        data = event_data(event)
        if data is None:
            self.has_comment = True
        elif data == b"[DONE]":
            self.has_ended = True
        else:
            try:
                return self._read_data(data, now)
            except _UNREADABLE:
                self.has_begun = True
        return False

    def _read_data(self, data: bytes, now: float) -> bool:
        raise NotImplementedError

    def _note_error(self, error: object) -> None:
        self.failure = failure_in(error)


def failure_in(error: object) -> RequestError | None:
    """The failure that the error in an event stands for."""
    fields = error if isinstance(error, dict) else {}
    status = fields.get("code")
    if not (isinstance(status, int) and 400 <= status < 600):
        status = _STATUS_BY_ERROR_TYPE.get(str(fields.get("type")), 500)
    return from_backend_status(status)


class _Delta(Struct, gc=False):
    role: Any = None
    content: Any = None
    reasoning: Any = None
    reasoning_content: Any = None
    refusal: Any = None
    tool_calls: Any = None
    function_call: Any = None


class _Choice(Struct, gc=False):
    index: int = 0
    delta: _Delta | None = None
    text: Any = None
    finish_reason: Any = None


class _Chunk(Struct, gc=False):
    choices: list[_Choice] | None = None
    id: Any = None
    model: Any = None
    system_fingerprint: Any = None
    usage: Any = None
    metrics: Any = None
    timings: Any = None
    error: Any = None


_decode_chunk = msgspec.json.Decoder(_Chunk).decode
_NO_DELTA = _Delta()


class ChunkObserver(Observer):
    """Reads the stream of a chat completion or a completion."""

    @property
    def is_whole(self) -> bool:
        # Some servers never send [DONE].
        return self.has_ended or len(self.answer.finish_reasons) >= self.num_choices

    def read(self, event: bytes, now: float) -> bool:
        if event.startswith(b"data: {"):
            try:
                return self._read_data(event[6:], now)
            except _UNREADABLE:
                pass  # it may have more lines, which the general reading joins
        return super().read(event, now)

    def _read_data(self, data: bytes, now: float) -> bool:
        chunk, answer = _decode_chunk(data), self.answer
        if answer.id is None:
            usage.note_identity(answer, chunk.id, chunk.model)
        has_token = False
        for choice in chunk.choices or ():
            delta = choice.delta or _NO_DELTA
            if (
                delta.content
                or choice.text
                or delta.reasoning
                or delta.reasoning_content
                or delta.tool_calls
                or delta.function_call
                or delta.refusal
            ):
                answer.note_token(choice.index, now)
                self.has_begun = has_token = True
                if delta.tool_calls or delta.function_call:
                    self.has_tool_call = True
            elif not delta.role:
                self.has_begun = True
            if choice.finish_reason:
                usage.note_finish(answer, choice.finish_reason)
        if chunk.system_fingerprint:
            usage.note_fingerprint(answer, chunk.system_fingerprint)
        if chunk.usage:
            usage.note_usage(answer, chunk.usage)
        if chunk.metrics or chunk.timings:
            usage.note_engine_times(answer, chunk.metrics or chunk.timings)
        if chunk.error:
            self._note_error(chunk.error)
        return has_token


class _Item(Struct):
    type: Any = None


class _ResponseEvent(Struct):
    type: str = ""
    delta: Any = None
    item: _Item = msgspec.field(default_factory=_Item)
    response: ReplySummary = msgspec.field(default_factory=ReplySummary)
    error: Any = None
    code: Any = None


_CLOSING_NAME = re.compile(rb'(?:event: ?|"type": ?")response\.(completed|incomplete|failed)\b')
_EDGE_BYTES = 256


class ResponsesObserver(Observer):
    _decode = msgspec.json.Decoder(_ResponseEvent).decode
    _is_closing = False

    def read(self, event: bytes, now: float) -> bool:
        if not isinstance(event, Fragment):
            return super().read(event, now)
        # A closing event repeats the whole answer. If it is too large to parse, its name must do.
        if named := _CLOSING_NAME.search(event[:_EDGE_BYTES] + event[-_EDGE_BYTES:]):
            self._is_closing = True
            self.failure = from_backend_status(500) if named[1] == b"failed" else None
        self.has_begun, self.has_ended = True, self._is_closing and ends_event(event)
        return False

    def _read_data(self, data: bytes, now: float) -> bool:
        event = self._decode(data)
        kind = event.type.removeprefix("response.")
        if (kind.endswith(".delta") and event.delta) or (
            kind == "output_item.added" and event.item.type == "function_call"
        ):
            self.answer.note_token(0, now)
            self.has_begun = True
            self.has_tool_call |= kind not in ("output_text.delta", "reasoning_text.delta")
            return True
        if kind == "created":
            usage.note_identity(self.answer, event.response.id, event.response.model)
        elif kind in ("completed", "incomplete"):
            usage.note_summary(self.answer, event.response)
            self.has_ended = True
        elif kind in ("failed", "error") or event.error:
            self._note_error(event.error or event.response.error or {"code": event.code})
        elif kind not in ("queued", "in_progress", "output_item.added", "content_part.added"):
            self.has_begun = True
        return False


class _MessageDelta(Struct):
    text: Any = None
    thinking: Any = None
    partial_json: Any = None
    stop_reason: Any = None


class _MessageEvent(Struct):
    type: str = ""
    delta: _MessageDelta = msgspec.field(default_factory=_MessageDelta)
    content_block: _Item = msgspec.field(default_factory=_Item)
    message: ReplySummary = msgspec.field(default_factory=ReplySummary)
    usage: Any = None
    error: Any = None


class MessagesObserver(Observer):
    _decode = msgspec.json.Decoder(_MessageEvent).decode

    def _read_data(self, data: bytes, now: float) -> bool:
        event, answer = self._decode(data), self.answer
        kind, delta = event.type, event.delta
        is_tool_call = event.content_block.type == "tool_use"
        if delta.text or delta.thinking or delta.partial_json or is_tool_call:
            answer.note_token(0, now)
            self.has_begun = True
            self.has_tool_call |= is_tool_call
            return True
        if kind == "message_start":
            usage.note_summary(answer, event.message)
            answer.output_tokens = None  # a placeholder; the count comes in message_delta
        elif kind == "message_delta":
            usage.note_usage(answer, event.usage)
            usage.note_finish(answer, delta.stop_reason)
            self._lacks_a_reason = delta.stop_reason is None  # which is how vLLM spells an abort
        elif kind == "message_stop":
            self.has_ended = True
        elif kind == "error" or event.error:
            self._note_error(event.error)
        elif kind == "ping":
            self.has_comment = True
        elif kind != "content_block_start":
            self.has_begun = True
        return False


OBSERVERS: dict[Api, type[Observer]] = {
    Api.OPENAI: ChunkObserver,
    Api.RESPONSES: ResponsesObserver,
    Api.ANTHROPIC: MessagesObserver,
}
