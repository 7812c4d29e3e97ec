"""Streams one question through each SDK, and gives what must not depend on a break."""

import json
from typing import NamedTuple

import anthropic
import openai


class Said(NamedTuple):
    reasoning: str
    text: str
    calls: list
    finish: object
    usage: tuple


class Sdks:
    def __init__(self, url, model):
        options = {"api_key": "x", "max_retries": 0}
        self._openai = openai.AsyncOpenAI(base_url=url + "/v1", **options)
        self._anthropic = anthropic.AsyncAnthropic(base_url=url, **options)
        self._model = model

    async def close(self):
        await self._openai.close()
        await self._anthropic.close()

    async def chat(self, question, max_tokens, stop=None, function=None):
        more = {"tools": [{"type": "function", "function": function}]} if function else {}
        stream = await self._openai.chat.completions.create(
            messages=[{"role": "user", "content": question}],
            **self._options(max_tokens, stop) | more,
        )
        *chunks, last = [chunk async for chunk in stream]
        deltas = [chunk.choices[0].delta for chunk in chunks]
        assert [delta.role for delta in deltas if delta.role] == ["assistant"]
        calls = []
        for call in (call for delta in deltas for call in delta.tool_calls or ()):
            if call.function.name:
                calls.append([call.function.name, ""])
            calls[call.index][1] += call.function.arguments or ""
        return Said(
            "".join(getattr(delta, "reasoning", None) or "" for delta in deltas),
            "".join(delta.content or "" for delta in deltas),
            [(name, json.loads(arguments)) for name, arguments in calls],
            *_ending(chunks, last),
        )

    async def completion(self, question, max_tokens, stop=None):
        options = self._options(max_tokens, stop)
        stream = await self._openai.completions.create(prompt=question, **options)
        *chunks, last = [chunk async for chunk in stream]
        text = "".join(chunk.choices[0].text for chunk in chunks)
        return Said("", text, [], *_ending(chunks, last))

    async def messages(self, question, max_tokens, stop=None, function=None):
        more = {"stop_sequences": stop} if stop else {}
        if function:
            more["tools"] = [{"name": function["name"], "input_schema": function["parameters"]}]
        async with self._anthropic.messages.stream(
            model=self._model,
            system=[{"type": "text", "text": "Be kind."}, {"type": "text", "text": "Be full."}],
            messages=[{"role": "user", "content": question}],
            max_tokens=max_tokens,
            extra_body={"temperature": 0},
            **more,
        ) as stream:
            message = await stream.get_final_message()
        usage, blocks = message.usage, message.content
        cached = (usage.cache_read_input_tokens or 0) + (usage.cache_creation_input_tokens or 0)
        return Said(
            "|".join(block.thinking for block in blocks if block.type == "thinking"),
            "|".join(block.text for block in blocks if block.type == "text"),
            [(block.name, block.input) for block in blocks if block.type == "tool_use"],
            (message.stop_reason, message.stop_sequence),
            (usage.input_tokens + cached, usage.output_tokens),
        )

    async def responses(self, question, max_tokens, function=None):
        more = {"tools": [{"type": "function", **function}]} if function else {}
        stream = await self._openai.responses.create(
            model=self._model,
            input=question,
            max_output_tokens=max_tokens,
            temperature=0,
            stream=True,
            **more,
        )
        events = [event async for event in stream]
        assert [event.sequence_number for event in events] == list(range(len(events)))
        response = events[-1].response
        items, usage = response.output, response.usage
        text = "".join(e.delta for e in events if e.type == "response.output_text.delta")
        assert (response.id, response.output_text) == (events[0].response.id, text)
        return Said(
            "|".join(item.content[0].text for item in items if item.type == "reasoning"),
            text,
            [(i.name, json.loads(i.arguments)) for i in items if i.type == "function_call"],
            response.status,
            (usage.input_tokens, usage.output_tokens),
        )

    def _options(self, max_tokens, stop):
        options = {"model": self._model, "max_tokens": max_tokens, "temperature": 0, "stop": stop}
        return options | {"stream": True, "stream_options": {"include_usage": True}}


def _ending(chunks, last):
    assert len({(chunk.id, chunk.model, chunk.created) for chunk in (*chunks, last)}) == 1
    [reason] = filter(None, (chunk.choices[0].finish_reason for chunk in chunks))
    return reason, (last.usage.prompt_tokens, last.usage.completion_tokens)
