"""Requests and events to put on the wire."""

import json
import random
from pathlib import Path

CHAT = "/v1/chat/completions"
DONE = b"data: [DONE]\n\n"


def fixture(name):
    return (Path(__file__).parents[1] / "fixtures" / name).read_bytes()


def sse(payload):
    return (
        b"data: "
        + json.dumps(payload, separators=(",", ":"), ensure_ascii=False).encode()
        + b"\n\n"
    )


def events_of(stream):
    """The data of each event that has some, apart from [DONE]."""
    return [json.loads(line[5:]) for line in stream.splitlines() if line.startswith(b"data: {")]


def delta(finish_reason=None, index=0, **fields):
    choice = {"index": index, "delta": fields, "finish_reason": finish_reason}
    return sse({"id": "answer-1", "model": "tiny", "choices": [choice]})


def usage(prompt_tokens, completion_tokens):
    counts = {"prompt_tokens": prompt_tokens, "completion_tokens": completion_tokens}
    return sse({"id": "answer-1", "choices": [], "usage": counts})


def error_event(code):
    return sse({"error": {"message": "the engine says no", "code": code}})


ROLE = delta(role="assistant", content="")
WORD = delta(content=" lane")
STOP = delta("stop") + DONE


def chat(*turns, system=None, **fields):
    messages = [{"role": "system", "content": system}] if system else []
    for number, text in enumerate(turns or ["Hello"]):
        messages.append({"role": "assistant" if number % 2 else "user", "content": text})
    return {"model": "tiny", "messages": messages, "stream": True} | fields


def text(size_bytes, seed):
    return random.Random(seed).randbytes(size_bytes // 2).hex()
