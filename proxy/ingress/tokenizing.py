"""Gets a request's real token ids, and hashes them as its backends' KV events are hashed."""

import asyncio
from collections.abc import Sequence

from msgspec.structs import replace

from backends.kv_events.feed import Feed
from policies.api.request import Request
from policies.kv_cache.token_blocks import TOKEN_BYTES, Fallback, Tokenized, hash_tokens, root_hash
from proxy.ingress.token_query import TokenQuery
from proxy.server.service import Service

_BLOCKS_PER_STEP = 1024


async def with_tokens(service: Service, request: Request, query: TokenQuery | None) -> Request:
    feeds = [
        feed
        for server, feed in service.fleet.feeds.items()
        if server.is_up and server.serves(request.model)
    ]
    if not feeds:
        return request
    if query is None:
        return replace(request, tokenized=Tokenized(fallback=Fallback.NOT_TOKENIZABLE))
    started_at, timeout_s = service.clock(), service.config.prefix_index.tokenize_timeout_ms / 1000
    ids = query.ids or await _ask(feeds, query.question, timeout_s)
    if isinstance(ids, Fallback):
        tokenized = Tokenized(took_s=service.clock() - started_at, fallback=ids)
    else:
        root = root_hash(next(filter(None, (f.adapter_of(request.model) for f in feeds)), None))
        sizes = {feed.cache.block_tokens for feed in feeds} - {0}
        blocks = {size: await _hash(root, ids, size, query.mark) for size in sizes}
        tokenized = Tokenized(ids, blocks, service.clock() - started_at)
    return replace(request, tokenized=tokenized)


async def _ask(feeds: Sequence[Feed], question: bytes, timeout_s: float) -> bytes | Fallback:
    """Backends of one model have one tokenizer, so the least busy answers for them all."""
    for feed in feeds:
        if not feed.tokens.is_working and feed.tokens.start_trial(question, timeout_s):
            break
    if not (working := [feed for feed in feeds if feed.tokens.is_working]):
        return feeds[0].tokens.last_failure
    chosen = min(working, key=lambda feed: (feed.tokens.num_waiting, feed.server.num_in_flight))
    return await chosen.tokens.tokenize(question, timeout_s)


async def _hash(root: int, ids: bytes, block_tokens: int, mark: bytes) -> list[int]:
    """In steps, so that a long prompt puts no gap in the streams."""
    step = _BLOCKS_PER_STEP * block_tokens * TOKEN_BYTES
    blocks = hash_tokens(root, ids[:step], block_tokens, {0: mark})
    for start in range(step, len(ids), step):
        await asyncio.sleep(0)
        blocks += hash_tokens(blocks[-1], ids[start : start + step], block_tokens, {})
    return blocks
