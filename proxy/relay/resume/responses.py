"""Continues a stream of OpenAI's Responses API."""

import uuid
from collections.abc import Iterator

from proxy.protocol.sse import named_event
from proxy.relay.resume.writer import Delta, Ending, Json, ResumedUsage, Text, Writer

# For each type of item: the start of its events' names, and the start of its id.
_NAMES = {
    "message": ("response.output_text", "msg"),
    "reasoning": ("response.reasoning_text", "rs"),
    "function_call": ("response.function_call_arguments", "fc"),
}
_NEW_ITEMS: dict[str, Json] = {
    "text": {"type": "message", "role": "assistant", "content": []},
    "reasoning": {"type": "reasoning", "summary": [], "content": []},
}


class ResponsesWriter(Writer):
    def __init__(self) -> None:
        super().__init__()
        self._response: Json = {}
        self._done_items: list[Json] = []
        self._item: Json = {}
        self._item_texts: list[str] = []
        self._content_index = self._sequence_number = 0

    def read(self, event: Json) -> None:
        self._sequence_number = event.get("sequence_number", self._sequence_number + 1)
        match event["type"].removeprefix("response."):
            case "created":
                self._response, self.model = event["response"], event["response"].get("model")
            case "output_item.added":
                self._item, self._item_texts = event["item"], []
            case "output_item.done":
                self._done_items.append(event["item"])
            case "output_text.delta" | "reasoning_text.delta" as name:
                is_text, text = name == "output_text.delta", event["delta"]
                self._content_index = event.get("content_index", 0)
                self._item_texts.append(text)
                self.pieces.append(Text("text" if is_text else "reasoning", text))

    def write(self, delta: Delta, usage: ResumedUsage) -> list[bytes]:
        return list(self._events(delta))

    def end(self, ending: Ending) -> list[bytes]:
        usage, is_cut = ending.usage, ending.reason == "length"
        status = "incomplete" if is_cut else "completed"
        events = [*self._events(ending.last), *self._close_item(status)]
        response = self._response | {
            "status": status,
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": self._done_items,
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {
                    "cached_tokens": usage.cached_tokens or 0,
                    "cache_write_tokens": 0,
                },
                "output_tokens": usage.output_tokens,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens or 0},
                "total_tokens": usage.prompt_tokens + usage.output_tokens,
            },
        }
        return [*events, self._event(f"response.{status}", {"response": response})]

    def _events(self, delta: Delta) -> Iterator[bytes]:
        for kind, text in delta.texts:
            if _NEW_ITEMS[kind]["type"] != self._item["type"]:
                yield from self._next_item(_NEW_ITEMS[kind])
                yield self._part_event("response.content_part.added", {"part": self._part("")})
            yield self._delta(text)
        for call in delta.tool_calls:
            function = call.get("function") or {}
            if tool_name := function.get("name"):
                fields = {"call_id": call.get("id"), "name": tool_name, "arguments": ""}
                yield from self._next_item({"type": "function_call", **fields})
            if arguments := function.get("arguments"):
                yield self._delta(arguments)

    def _delta(self, text: str) -> bytes:
        self._item_texts.append(text)
        return self._text_event("delta", {"delta": text})

    def _next_item(self, item: Json) -> Iterator[bytes]:
        yield from self._close_item("completed")
        item_id = f"{_NAMES[item['type']][1]}_{uuid.uuid4().hex}"
        self._item = {"id": item_id, "status": "in_progress", **item}
        self._item_texts, self._content_index = [], 0
        yield self._item_event("response.output_item.added")

    def _close_item(self, status: str) -> Iterator[bytes]:
        text = "".join(self._item_texts)
        if self._item["type"] == "function_call":
            yield self._text_event("done", {"name": self._item["name"], "arguments": text})
            self._item |= {"status": status, "arguments": text}
        else:
            yield self._text_event("done", {"text": text})
            yield self._part_event("response.content_part.done", {"part": self._part(text)})
            self._item |= {"status": status, "content": [self._part(text)]}
        yield self._item_event("response.output_item.done")
        self._done_items.append(self._item)

    def _part(self, text: str) -> Json:
        if self._item["type"] == "reasoning":
            return {"type": "reasoning_text", "text": text}
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}

    def _text_event(self, step: str, fields: Json) -> bytes:
        kind = self._item["type"]
        more: Json = {"logprobs": []} if kind == "message" else {}
        return self._part_event(f"{_NAMES[kind][0]}.{step}", fields | more)

    def _part_event(self, name: str, fields: Json) -> bytes:
        place = {"item_id": self._item["id"], "output_index": len(self._done_items)}
        if self._item["type"] != "function_call":
            place["content_index"] = self._content_index
        return self._event(name, place | fields)

    def _item_event(self, name: str) -> bytes:
        return self._event(name, {"output_index": len(self._done_items), "item": self._item})

    def _event(self, name: str, fields: Json) -> bytes:
        self._sequence_number += 1
        return named_event(name, {"sequence_number": self._sequence_number, **fields})
