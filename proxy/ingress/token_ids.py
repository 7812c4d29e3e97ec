"""Gets the very token ids that a request will be served with, and hashes them as KV events are."""

import asyncio
from array import array
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import msgspec

from backends.kv_events.feed import Feed
from policies.api.prompt import TOKEN_BYTES, Fallback, Prompt, Tokenized
from policies.api.request import Request
from policies.kv_cache.announced_blocks import hash_tokens, mark_of, root_hash
from proxy.protocol.routes import CHAT, Route

# About a million tokens. The question is a second copy of the prompt, and is held in memory.
_MAX_KEY_BYTES = 4 * 2**20
_TEXT_FIELDS = ("model", "add_special_tokens")
_CHAT_FIELDS = (
    *_TEXT_FIELDS,
    "messages",
    "tools",
    "add_generation_prompt",
    "continue_final_message",
    "chat_template",
)
# These change the prompt in ways that /tokenize does not follow.
_UNSUPPORTED_FIELDS = ("truncate_prompt_tokens", "prompt_embeds", "features", "image_data")
_TEMPLATE_FIELDS = ("documents", "reasoning_effort")
QUERY_FIELDS = (*_CHAT_FIELDS, *_UNSUPPORTED_FIELDS, *_TEMPLATE_FIELDS, "chat_template_kwargs")
_BLOCKS_PER_STEP = 1024


class TokenQuery(NamedTuple):
    mark: bytes
    """The mark of the first block, which carries the cache salt."""
    question: bytes = b""
    ids: bytes = b""
    """The packed token ids, if the prompt was a token array and so needs no call."""


def token_query(route: Route, body: dict[str, Any], prompt: Prompt) -> TokenQuery | None:
    """How to get the request's tokens, or None if they cannot be known."""
    salt, text = body.get("cache_salt") or None, body.get("prompt")
    if route.takes_tokens:
        text = body.get("token_ids") or body.get("input_ids") or body.get("text")
    if not 0 < prompt.key_bytes <= _MAX_KEY_BYTES or not isinstance(salt, str | None):
        return None
    if any(body.get(name) is not None for name in _UNSUPPORTED_FIELDS):
        return None
    if isinstance(text, list) and len(text) == 1 and isinstance(text[0], str | list):
        text = text[0]
    try:
        mark = mark_of([salt] if salt else [])
        if route.operation == "text_completion" and isinstance(text, list):
            return TokenQuery(mark, ids=array("I", text).tobytes()) if text else None
        if route.operation == "text_completion" and isinstance(text, str):
            question = _given(body, _TEXT_FIELDS) | {"prompt": text}
        elif route == CHAT and prompt.is_plain_text:  # attachments would be fetched twice
            question = _given(body, _CHAT_FIELDS) | _template_options(body)
        else:
            return None
        return TokenQuery(mark, msgspec.json.encode(question))
    except (TypeError, ValueError, OverflowError, RecursionError):
        return None


def _given(body: dict[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    return {name: body[name] for name in names if body.get(name) is not None}


def _template_options(body: dict[str, Any]) -> dict[str, Any]:
    """The template's options. vLLM's chat route passes it two more than its /tokenize does."""
    options = {**(body.get("chat_template_kwargs") or {})}
    options |= _given(body, _TEMPLATE_FIELDS)
    if (effort := body.get("reasoning_effort")) is not None:
        options.setdefault("enable_thinking", effort != "none")
    return {"chat_template_kwargs": options} if options else {}


async def tokenize(
    request: Request,
    query: TokenQuery | None,
    all_feeds: Iterable[Feed],
    timeout_s: float,
    clock: Callable[[], float],
) -> Tokenized | None:
    """The request's tokens, or why there are none. None if no backend of its model has events."""
    feeds = [
        feed
        for feed in all_feeds
        if feed.server.backend.is_up and feed.server.backend.serves(request.model)
    ]
    if not feeds:
        return None
    if query is None:
        return Tokenized(fallback=Fallback.NOT_TOKENIZABLE)
    started_at = clock()
    ids = query.ids or await _ask(feeds, query.question, timeout_s)
    if isinstance(ids, Fallback):
        return Tokenized(took_s=clock() - started_at, fallback=ids)
    root = root_hash(next(filter(None, (f.adapter_of(request.model) for f in feeds)), None))
    sizes = {feed.cache.block_tokens for feed in feeds} - {0}
    blocks = {size: await _hash(root, ids, size, query.mark) for size in sizes}
    return Tokenized(ids, blocks, clock() - started_at)


async def _ask(feeds: Sequence[Feed], question: bytes, timeout_s: float) -> bytes | Fallback:
    """Asks the least busy backend for the tokens, since those of one model share a tokenizer."""
    for feed in feeds:
        if not feed.tokens.is_working and feed.tokens.start_trial(question, timeout_s):
            break
    if not (working := [feed for feed in feeds if feed.tokens.is_working]):
        return feeds[0].tokens.last_failure
    chosen = min(
        working, key=lambda feed: (feed.tokens.num_waiting, feed.server.backend.num_in_flight)
    )
    return await chosen.tokens.tokenize(question, timeout_s)


async def _hash(root: int, ids: bytes, block_tokens: int, mark: bytes) -> list[int]:
    """Hashes the tokens in steps, so that a long prompt puts no gap in the streams."""
    step = _BLOCKS_PER_STEP * block_tokens * TOKEN_BYTES
    blocks = hash_tokens(root, ids[:step], block_tokens, {0: mark})
    for start in range(step, len(ids), step):
        await asyncio.sleep(0)
        blocks += hash_tokens(blocks[-1], ids[start : start + step], block_tokens, {})
    return blocks
