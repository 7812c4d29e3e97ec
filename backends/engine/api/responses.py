"""OpenAI's Responses API, without stored state: each request carries its whole conversation."""

from collections.abc import Iterator
from itertools import count

from backends.chat_apis.fields import (
    InvalidRequestError,
    Json,
)
from backends.chat_apis.responses import responses_as_chat
from backends.engine.api.content_blocks import Block, BlocksReply, Event
from backends.engine.api.generation import Generation
from backends.engine.api.replies import named_event
from backends.engine.engine import Engine

_ECHOED_DEFAULTS: Json = {
    "instructions": None,
    "max_output_tokens": None,
    "metadata": None,
    "parallel_tool_calls": True,
    "previous_response_id": None,
    "reasoning": None,
    "text": None,
    "tool_choice": "auto",
    "tools": [],
    "truncation": "disabled",
}
# For each kind of block: the start of its events' names, and the key of its whole text.
_EVENTS = {
    "text": ("response.output_text", "text"),
    "reasoning": ("response.reasoning_text", "text"),
    "call": ("response.function_call_arguments", "arguments"),
}


class ResponsesReply(BlocksReply):
    def __init__(self, engine: Engine, generation: Generation, fields: Json) -> None:
        super().__init__(engine, generation, fields)
        self._sequence_numbers = count()

    translate = staticmethod(responses_as_chat)

    def error_event(self, error: InvalidRequestError) -> bytes:
        failure = {"status": "failed", "error": {"code": "invalid_prompt", "message": str(error)}}
        return self._encode(("response.failed", {"response": self._response() | failure}))

    def _whole(self) -> Json:
        generation, is_cut = self._generation, self._choice.finish_reason == "length"
        return self._response() | {
            "status": "incomplete" if is_cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": [self._item(block, is_done=True) for block in self._blocks],
            "usage": {
                "input_tokens": generation.prompt_tokens,
                "input_tokens_details": {
                    "cached_tokens": generation.cached_tokens,
                    "cache_write_tokens": 0,
                },
                "output_tokens": generation.output_tokens,
                "output_tokens_details": {"reasoning_tokens": generation.reasoning_tokens},
                "total_tokens": generation.prompt_tokens + generation.output_tokens,
            },
        }

    def _encode(self, event: Event) -> bytes:
        return named_event(event[0], sequence_number=next(self._sequence_numbers), **event[1])

    def _start(self) -> Iterator[Event]:
        yield "response.created", {"response": self._response()}
        yield "response.in_progress", {"response": self._response()}

    def _block_start(self, block: Block) -> Iterator[Event]:
        item = self._item(block, is_done=False)
        yield "response.output_item.added", {"output_index": block.index, "item": item}
        if block.kind != "call":
            yield "response.content_part.added", _position(block) | {"part": _part(block)}

    def _block_delta(self, block: Block, text: str, logprobs: list[Json]) -> Event:
        more = {"logprobs": logprobs} if block.kind == "text" else {}
        return f"{_EVENTS[block.kind][0]}.delta", _position(block) | {"delta": text} | more

    def _block_end(self, block: Block) -> Iterator[Event]:
        name, key = _EVENTS[block.kind]
        more = {"logprobs": block.logprobs} if block.kind == "text" else {}
        yield f"{name}.done", _position(block) | {key: block.text} | more
        if block.kind != "call":
            yield "response.content_part.done", _position(block) | {"part": _part(block)}
        item = self._item(block, is_done=True)
        yield "response.output_item.done", {"output_index": block.index, "item": item}

    def _end(self) -> Iterator[Event]:
        response = self._whole()
        yield f"response.{response['status']}", {"response": response}

    def _response(self) -> Json:
        """The response before it has any output."""
        sampling = self._choice.sequence.sampling
        echoed = {name: self._fields.get(name, value) for name, value in _ECHOED_DEFAULTS.items()}
        return echoed | {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": self._created,
            "model": self._model,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": [],
            "store": False,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "usage": None,
        }

    def _item(self, block: Block, is_done: bool) -> Json:
        is_cut = block is self._blocks[-1] and self._choice.finish_reason == "length"
        status = "in_progress" if not is_done else "incomplete" if is_cut else "completed"
        item: Json = {"id": block.id, "status": status}
        if block.kind == "call":
            call = {"call_id": block.id, "name": block.tool_name, "arguments": block.text}
            return item | {"type": "function_call"} | call
        item["content"] = [_part(block)] if is_done else []
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": []}
        return item | {"type": "message", "role": "assistant"}


def _position(block: Block) -> Json:
    in_content = {} if block.kind == "call" else {"content_index": 0}
    return {"item_id": block.id, "output_index": block.index} | in_content


def _part(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    logprobs = block.logprobs
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": logprobs}
