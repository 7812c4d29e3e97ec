"""The demo's conversations, and the table of how each turn was served."""

import asyncio
import json
import time
from string import Formatter

import aiohttp
from rich.console import Console

_SYSTEM = "You are a helpful assistant. Answer in one short sentence."
_CONVERSATIONS = {
    "travel": ("What is the capital of France?", "Name a museum there.", "What is it known for?"),
    "python": ("What is a Python list?", "How do I sort one?", "And how do I reverse it?"),
    "space": ("What is the Moon?", "Does it have air?", "Who first walked on it?"),
}
_TIMES = " {cached:>7} {queue:>8} {TTFT:>7} {TPOT:>7}"
_ROW = "{turn:<8} {class:<11} {backend:<8}" + _TIMES
_SPLIT_ROW = "{turn:<8} {prefill:<8} {decode:<8} {transfer:>8}" + _TIMES


async def show_chats(url: str, model: str, is_split: bool, console: Console) -> None:
    row = _SPLIT_ROW if is_split else _ROW
    headings = {name: name for _, name, _, _ in Formatter().parse(row) if name}
    console.print("\n" + row.format(**headings), style="bold")
    async with aiohttp.ClientSession(url, raise_for_status=True) as session:

        async def converse(name: str) -> None:
            messages = [{"role": "system", "content": _SYSTEM}]
            for number, question in enumerate(_CONVERSATIONS[name], start=1):
                messages.append({"role": "user", "content": question})
                answer, figures = await _ask(session, model, messages)
                messages.append({"role": "assistant", "content": answer})
                console.print(row.format(turn=f"{name} {number}", **figures))
                line = f"  {question} {' '.join(answer.split())}"
                console.print(line, style="dim", soft_wrap=False, no_wrap=True, overflow="ellipsis")

        await asyncio.gather(*map(converse, _CONVERSATIONS))
    console.print("\n`cached` is how many of the prompt's tokens the engine did not compute again.")
    if is_split:
        console.print("`transfer` is how long the decode engine took to pull the KV blocks.")


async def _ask(
    session: aiohttp.ClientSession, model: str, messages: list[dict[str, str]]
) -> tuple[str, dict[str, str]]:
    body = {"model": model, "messages": messages, "max_tokens": 32, "temperature": 0}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    answer, moments, usage, transfer_ms = "", [time.monotonic()], None, None
    async with session.post("/v1/chat/completions", json=body) as reply:
        async for line in reply.content:
            event = json.loads(line[len("data: ") :]) if line.startswith(b"data: {") else {}
            usage = event.get("usage") or usage
            transfer_ms = event.get("metrics", {}).get("kv_transfer_time_ms", transfer_ms)
            deltas = [choice["delta"] for choice in event.get("choices", ())]
            if text := "".join(each["content"] or each.get("reasoning", "") for each in deltas):
                answer += text
                moments.append(time.monotonic())
    if usage is None:
        raise aiohttp.ClientPayloadError("the answer broke off")
    sent_at, *token_times = moments
    num_gaps = usage["completion_tokens"] - 1
    has_gaps = token_times and num_gaps
    return answer, {
        "class": reply.headers["x-tokenlane-class"],
        "backend": reply.headers["x-tokenlane-backend"],
        "prefill": reply.headers.get("x-tokenlane-prefill-backend", "-"),
        "decode": reply.headers["x-tokenlane-backend"],
        "transfer": "-" if transfer_ms is None else _in_ms(transfer_ms / 1000),
        "cached": f"{usage['prompt_tokens_details']['cached_tokens']}/{usage['prompt_tokens']}",
        "queue": f"{reply.headers['x-tokenlane-queue-ms']} ms",
        "TTFT": _in_ms(token_times[0] - sent_at) if token_times else "-",
        "TPOT": _in_ms((token_times[-1] - token_times[0]) / num_gaps) if has_gaps else "-",
    }


def _in_ms(duration_s: float) -> str:
    return f"{duration_s * 1000:.0f} ms"
