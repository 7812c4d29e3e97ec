"""Reads the streams of the engines' own routes, which take and give token ids."""

from typing import Any

import msgspec
from msgspec import Struct

from proxy.protocol.routes import Api
from proxy.relay import usage
from proxy.relay.observers import OBSERVERS, Observer
from tracing.timeline import Answer


class _Choice(Struct, gc=False):
    index: int = 0
    token_ids: list[int] | None = None
    finish_reason: Any = None


class _VllmChunk(Struct, gc=False):
    request_id: Any = None
    choices: list[_Choice] | None = None
    usage: Any = None
    metrics: Any = None
    error: Any = None


class VllmTokensObserver(Observer):
    """Reads the stream of vLLM's /inference/v1/generate."""

    _decode = msgspec.json.Decoder(_VllmChunk).decode

    def _read_data(self, data: bytes, now: float) -> bool:
        chunk, answer = self._decode(data), self.answer
        if answer.id is None:
            usage.note_identity(answer, chunk.request_id, None)
        has_token = False
        for choice in chunk.choices or ():
            self.has_begun = True
            if choice.token_ids:
                answer.note_token(choice.index, now)
                has_token = True
            usage.note_finish(answer, choice.finish_reason)
        if chunk.usage:
            usage.note_usage(answer, chunk.usage)
        usage.note_engine_times(answer, chunk.metrics)
        if chunk.error:
            self._note_error(chunk.error)
        return has_token


class _SglangChunk(Struct, gc=False):
    index: int = 0
    meta_info: usage.MetaInfo | None = None
    error: Any = None


class SglangTokensObserver(Observer):
    """Reads the stream of SGLang's /generate, by token counts since events may repeat the text."""

    _decode = msgspec.json.Decoder(_SglangChunk).decode

    def __init__(self, answer: Answer, num_choices: int) -> None:
        super().__init__(answer, num_choices)
        self._tokens_by_choice: dict[int, int] = {}

    @property
    def is_whole(self) -> bool:
        # Other servers have a route of this name too, and their streams just end.
        return self.has_ended or (self.has_begun and not self._tokens_by_choice)

    def _read_data(self, data: bytes, now: float) -> bool:
        chunk, counts = self._decode(data), self._tokens_by_choice
        if chunk.error:
            self._note_error(chunk.error)
            return False
        self.has_begun, has_token = True, True
        if info := chunk.meta_info:
            has_token = (info.completion_tokens or 0) > counts.get(chunk.index, 0)
            counts[chunk.index] = info.completion_tokens or 0
            usage.note_meta_info(self.answer, info)
            self.answer.output_tokens = sum(counts.values())
        if has_token:
            self.answer.note_token(chunk.index, now)
        return has_token


ALL_OBSERVERS: dict[Api, type[Observer]] = OBSERVERS | {
    Api.VLLM_TOKENS: VllmTokensObserver,
    Api.SGLANG_TOKENS: SglangTokensObserver,
}
