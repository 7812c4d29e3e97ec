"""A server that gives token ids as vLLM does, and whose answers count upward."""

import asyncio

from tests.support.scripted_server import ScriptedServer
from tests.support.wire import DONE, events_of, sse

PROMPT_IDS = [7, 7, 7]


def counted(name, length):
    """The whole answer to a request whose `user` is `name`."""
    return "".join(f" {name}.{number}" for number in range(length))


def text_of(reply):
    choices = [choice for event in events_of(reply.body) for choice in event.get("choices", ())]
    return "".join(choice["delta"].get("content", "") for choice in choices)


class CountingServer(ScriptedServer):
    """Every token names its request and its place, so no wrong one can pass for a right one."""

    def __init__(self, trouble=None, gap_s=0):
        """`trouble(call, number)` is awaited before each token. If it gives true, that is all."""
        super().__init__(self._answer, owner="vllm")
        self.trouble, self._gap_s = trouble, gap_s
        self.thawed = asyncio.Event()
        self.thawed.set()

    async def _answer(self, call):
        body = call.json
        prompt_ids, is_chat = body.get("prompt", PROMPT_IDS), "messages" in body
        start, head = len(prompt_ids) - len(PROMPT_IDS), {"id": f"{id(call):x}", "model": "tiny"}
        end = start + body["max_tokens"]
        for number in range(start, end):
            await self.thawed.wait()
            if self.trouble and await self.trouble(call, number):
                return
            text = f" {body.get('user')}.{number}"
            choice = {"delta": {"content": text}} if is_chat else {"text": text}
            choice |= {"finish_reason": "length" if number == end - 1 else None}
            first = {"prompt_token_ids": prompt_ids} if number == start else {}
            await call.send(sse(head | {"choices": [choice | {"token_ids": [number]}]} | first))
            await asyncio.sleep(self._gap_s)
        usage = {"prompt_tokens": len(prompt_ids), "completion_tokens": end - start}
        if body.get("stream_options"):
            await call.send(sse(head | {"choices": [], "usage": usage}))
        await call.send(DONE)
