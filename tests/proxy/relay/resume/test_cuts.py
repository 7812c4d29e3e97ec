"""Captured vLLM streams that break at every byte, and are continued as vLLM would."""

import json
import re
from random import Random

import pytest

from proxy.ingress.inspection import BodyOptions, inspect
from proxy.protocol.intake import Intake
from proxy.protocol.routes import RouteTable
from proxy.relay.resume.continuation import Resumable
from proxy.relay.token_shortcut import KeepingShortcut
from tests.support.offline_relay import Offline, chunked
from tests.support.wire import CHAT, DONE, chat, events_of, fixture, sse
from tracing.timeline import Answer

# The captures' answer, with one token changed to characters of several bytes and an escape.
TEXTS = {56: "H", 19712: "ugging", 8182: ' 日本🙂"', 42: ":", 2: ""}
PROMPT = events_of(fixture("chat_stream_token_ids.sse"))[0]["prompt_token_ids"]
CAPTURES = {
    CHAT: ("chat_stream_token_ids.sse", chat(stream_options={"include_usage": True})),
    "/v1/messages": ("messages_stream.sse", chat(max_tokens=8)),
    "/v1/responses": ("responses_stream.sse", {"model": "tiny", "input": "x", "stream": True}),
}


def captured(name):
    stream = fixture(name).replace(b" Face", ' 日本🙂\\"'.encode())
    return [event + b"\n\n" for event in stream.split(b"\n\n")[:-1]]


async def ask(path, question):
    if path == "/detokenize":
        return {"prompt": "".join(TEXTS.get(id, "<|im_start|>") for id in question["tokens"])}
    if path == "/v1/responses":
        return {"usage": {"input_tokens": len(PROMPT)}}
    if "messages" in question:
        return {"tokens": PROMPT}
    return {"tokens": [id for id, text in TEXTS.items() if text and text in question["prompt"]]}


def rest_of(ids):
    assert ids == [*PROMPT, *TEXTS][: len(ids)]
    rest, events = list(TEXTS.items())[len(ids) - len(PROMPT) :], []
    for token, text in rest:
        choice = {"text": text, "token_ids": [token], "finish_reason": None if text else "stop"}
        choice["prompt_token_ids"] = None if events else ids
        events.append(sse({"id": "another", "model": "tiny", "choices": [choice]}))
    usage = {"prompt_tokens": len(ids), "completion_tokens": len(rest)}
    return [*events, sse({"choices": [], "usage": usage}), DONE]


async def relayed(path, events, size_bytes, rng):
    """What the client gets if the first backend sends only so many bytes."""
    route, body = RouteTable().find("POST", path), json.dumps(CAPTURES[path][1]).encode()
    resumable = Resumable(
        route, Intake(inspect(body, BodyOptions(route)).request, body, False, b"", route.path)
    )
    offline, reads = Offline(route), []
    for event in events:
        if part := event[: max(0, size_bytes)]:
            read = chunked(event)[: None if part == event else len(chunked(event)) - len(event) - 2]
            read += part * (part != event)
            reads.append(reads.pop() + read if reads and rng.random() < 0.2 else read)
        size_bytes -= len(event)
    if await offline.relay(reads, will_retry=True, transcript=resumable.transcript):
        rest, offline.timeline.answer = await resumable.continuation(ask, 2048), Answer()
        events = rest_of(json.loads(rest.body)["prompt"]) if rest else events
        more = {"transcript": resumable.transcript, "translators": [rest.splice] if rest else ()}
        assert await offline.relay(map(chunked, [*events, b""]), **more) is None
    assert offline.client.has_ended
    return offline.body


def meaning(stream):
    """The events, less the fields that a server may leave out."""

    def plain(value):
        if isinstance(value, list):
            return list(map(plain, value))
        if not isinstance(value, dict):
            return value
        kept = {k: plain(v) for k, v in value.items() if k != "system_fingerprint"}
        return {key: each for key, each in kept.items() if each}

    return plain(events_of(stream)), re.findall(rb"event: .*|\[DONE\]", stream)


@pytest.mark.parametrize("path", CAPTURES)
async def test_a_cut_at_any_byte_gives_the_events_of_the_unbroken_stream(path):
    events, rng = captured(CAPTURES[path][0]), Random(0)
    whole = re.sub(rb'token_ids":\[.*?\]', b'token_ids":null', b"".join(events))
    size_bytes = sum(map(len, events))
    assert await relayed(path, events, size_bytes, rng) == whole
    expected = meaning(whole)
    for count in range(size_bytes):
        assert meaning(await relayed(path, events, count, rng)) == expected, count


@pytest.mark.parametrize("path", [CHAT, "/v1/messages"])
async def test_tokens_are_kept_without_being_parsed(path, monkeypatch):
    taken, take = [], KeepingShortcut.take
    monkeypatch.setattr(KeepingShortcut, "take", lambda *a: taken.append(take(*a)) or taken[-1])
    await relayed(path, captured(CAPTURES[path][0]), 10**6, Random(0))
    assert taken.count(True) == 3
