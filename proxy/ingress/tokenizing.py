"""Gets a request's real token ids, and hashes them as its backends' KV events are hashed."""

import asyncio
from collections.abc import Callable, Iterable, Sequence

from backends.kv_events.feed import Feed
from policies.api.request import Request
from policies.kv_cache.token_blocks import TOKEN_BYTES, Fallback, Tokenized, hash_tokens, root_hash
from proxy.ingress.token_query import TokenQuery

_BLOCKS_PER_STEP = 1024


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
