"""Spells a generation as OpenAI's chat and completions APIs do."""

import time
import uuid
from collections.abc import AsyncIterator
from importlib.metadata import version

import msgspec

from backends.engine.api.generation import Generation
from backends.engine.api.requests import StreamOptions

Json = dict[str, object]

_FINGERPRINT = f"tokenlane-{version('tokenlane')}"

# vLLM's names for the engine's own times, and one for the transfer, which it does not report.
_PHASE_FIELDS = {
    "queue": "queue_time_ms",
    "kv_transfer": "kv_transfer_time_ms",
    "prefill": "time_to_first_token_ms",
    "decode": "generation_time_ms",
}


class Reply:
    def __init__(self, generation: Generation, model: str, is_chat: bool) -> None:
        self._generation = generation
        self._is_chat = is_chat
        self._head: Json = {
            "id": f"{'chatcmpl' if is_chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": "chat.completion.chunk" if is_chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        }

    async def whole(self) -> Json:
        generation = self._generation
        texts = [""] * len(generation.choices)
        async for piece in generation.pieces():
            texts[piece.choice] += piece.text
        choices = [
            _choice(index, self._whole_content(texts[index]), choice.finish_reason)
            for index, choice in enumerate(generation.choices)
        ]
        kind = {"object": "chat.completion"} if self._is_chat else {}
        return self._head | kind | {"choices": choices} | self._totals()

    async def events(self, options: StreamOptions) -> AsyncIterator[bytes]:
        begun: set[int] = set()
        has_running_usage = options.include_usage and options.continuous_usage_stats
        async for index, text, finish_reason in self._generation.pieces():
            if self._is_chat and index not in begun:
                begun.add(index)
                yield self._event([_choice(index, {"delta": {"role": "assistant", "content": ""}})])
            if text or finish_reason:
                content: Json = {"delta": {"content": text}} if self._is_chat else {"text": text}
                more = {"usage": self._usage()} if has_running_usage else {}
                yield self._event([_choice(index, content, finish_reason)], **more)
        if options.include_usage:
            yield self._event([], **self._totals())
        yield b"data: [DONE]\n\n"

    def _whole_content(self, text: str) -> Json:
        message = {"role": "assistant", "content": text}
        return {"message": message} if self._is_chat else {"text": text}

    def _event(self, choices: list[Json], **more: object) -> bytes:
        return b"data: %b\n\n" % msgspec.json.encode(self._head | {"choices": choices} | more)

    def _totals(self) -> Json:
        phases = self._generation.phases.items()
        times = {_PHASE_FIELDS[name]: (end - start) * 1000 for name, (start, end) in phases}
        return {"usage": self._usage(), "metrics": times, "system_fingerprint": _FINGERPRINT}

    def _usage(self) -> Json:
        generation = self._generation
        return {
            "prompt_tokens": generation.prompt_tokens,
            "completion_tokens": generation.output_tokens,
            "total_tokens": generation.prompt_tokens + generation.output_tokens,
            "prompt_tokens_details": {"cached_tokens": generation.cached_tokens},
        }


def _choice(index: int, content: Json, finish_reason: str | None = None) -> Json:
    return {"index": index, **content, "logprobs": None, "finish_reason": finish_reason}
