"""Sessions: which requests continue one another, and which are live.

A session's name comes from the client if it gives one. What takes room in a cache is a context:
a prompt that its next turn will extend. Contexts are found by prefix alone, so a subagent, a fork
or a compacted history gets one of its own, whatever name it carries.
"""

from bisect import bisect_left
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

from cachetools import LRUCache
from msgspec import Struct
from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest

from policies.api.prompt import BLOCK_OFFSETS
from policies.api.request import Request, Session, Tenant
from policies.api.settings import Name, NonNegativeFloat, Settings
from policies.kv_cache.pauses import Pauses

NAMING_FIELD = "prompt_cache_key"
# Each is a header that names a session, and one that sets apart a subagent or a thread of it.
_NAMING_HEADERS = (
    ("x-claude-code-session-id", "x-claude-code-agent-id"),
    ("session-id", "thread-id"),
    ("session_id", "thread-id"),
    ("x-session-id", ""),
    ("x-smg-routing-key", ""),
)
_MAX_SESSIONS = 20_000
# A turn continues a context if it has that much of the context's own part. Clients edit the end.
_ANCHOR_SHARES = (1.0, 0.95, 0.85)


class SessionSettings(Settings, frozen=True):
    max_wait_s: NonNegativeFloat = 120.0
    header: Name | None = None


class TurnKind(NamedTuple):
    """A kind of turn. Turns of one kind are expected to be followed by similar pauses."""

    is_first: bool
    size: int
    """The prompt's length, in steps of four times."""

    @classmethod
    def of(cls, request: Request) -> "TurnKind":
        is_first = not (request.session and request.session.kept_tokens)
        return cls(is_first, request.prompt_tokens.bit_length() // 2)

    @property
    def typical_tokens(self) -> int:
        return 1 << 2 * self.size


class LatestTurn(Struct, eq=False):
    """The latest turn of a conversation."""

    session: Session
    tenant: Tenant
    """Its tenant, with the request's whole priority."""
    kind: TurnKind
    tokens: int
    anchors: list[int]
    """The keys by which its next turn finds it."""
    ended_at: float | None = None


class Sessions:
    def __init__(self) -> None:
        self.settings = SessionSettings()
        self.pauses: defaultdict[TurnKind, Pauses] = defaultdict(Pauses)
        self.num_later_turns = self.num_cold_turns = 0
        self._by_anchor: dict[int, LatestTurn] = {}
        self._running: dict[LatestTurn, None] = {}
        self._idle: OrderedDict[LatestTurn, None] = OrderedDict()
        self._turns: LRUCache[str, int] = LRUCache(_MAX_SESSIONS)

    def identify(self, request: Request) -> Session:
        """The session that a sized request belongs to. Nothing is noted."""
        earlier, depth = self._find(request)
        kept_tokens, pause_s = depth and request.tokens_in_blocks(depth), None
        if earlier and earlier.ended_at is not None:
            pause_s = max(0.0, request.arrived_at - earlier.ended_at)
        if name := name_of(request, self.settings):
            hashed = hashed_name(name, request.tenant.name)
            return Session(hashed, self._turns.get(hashed, 0) + 1, True, kept_tokens, pause_s)
        if earlier and pause_s is not None and not earlier.session.is_named:
            return Session(
                earlier.session.id, earlier.session.turn + 1, False, kept_tokens, pause_s
            )
        unique = f"{request.id} {request.arrived_at}".encode(errors="replace")
        return Session(xxh3_64_hexdigest(unique), 1, False, kept_tokens, pause_s)

    def begin_turn(self, request: Request, session: Session) -> LatestTurn:
        """Notes a dispatch. The turn takes over the idle context that it continues, if any."""
        earlier = self._find(request)[0] if session.kept_tokens else None
        if earlier and earlier.ended_at is not None:
            self.pauses[earlier.kind].note_return(request.arrived_at - earlier.ended_at)
            self._forget(earlier)
        if session.is_named:
            self._turns[session.id] = session.turn
        blocks, seed = request.prompt.blocks, _seed_of(request.tenant.name)
        num_shared = min(len(blocks), bisect_left(BLOCK_OFFSETS, request.prompt.system_bytes))
        depths = {num_shared + int((len(blocks) - num_shared) * each) for each in _ANCHOR_SHARES}
        anchors = [blocks[depth - 1] ^ seed for depth in depths if depth > num_shared]
        kind, tokens = TurnKind.of(request), request.own_tokens
        tenant = Tenant(request.tenant.name, request.priority, request.tenant.weight)
        context = LatestTurn(session, tenant, kind, tokens, anchors)
        self._running[context] = None
        self._by_anchor.update(dict.fromkeys(anchors, context))
        return context

    def end_turn(self, context: LatestTurn, was_served: bool, now: float) -> None:
        del self._running[context]
        context.ended_at, self._idle[context] = now, None
        self._by_anchor.update(dict.fromkeys(context.anchors, context))
        self.pauses[context.kind].note_end()
        if not was_served:
            context.tokens = 0
        if len(self._idle) > _MAX_SESSIONS:
            self._forget(next(iter(self._idle)))

    def note_cached(self, session: Session, cached_tokens: int) -> None:
        """Counts a turn, and whether most of its session's history had been evicted."""
        if session.kept_tokens:
            self.num_later_turns += 1
            self.num_cold_turns += cached_tokens < session.kept_tokens / 2

    def live(self, keep_s: Callable[[TurnKind], float], now: float) -> Iterator[LatestTurn]:
        """The contexts that are running, or are idle and expected back soon."""
        kept_s = {kind: keep_s(kind) for kind in self.pauses}
        yield from (context for context in self._running if kept_s.get(context.kind))
        longest_s = max(kept_s.values(), default=0.0)
        for context in reversed(self._idle):
            if (idle_s := now - (context.ended_at or 0.0)) >= longest_s:
                return
            if idle_s < kept_s[context.kind]:
                yield context

    def _find(self, request: Request) -> tuple[LatestTurn | None, int]:
        """The context that the request continues, and the number of blocks that they share."""
        blocks, seed, known = request.prompt.blocks, _seed_of(request.tenant.name), self._by_anchor
        anchors = map(seed.__xor__, reversed(blocks)) if seed else reversed(blocks)
        if (anchor := next(filter(known.__contains__, anchors), None)) is None:
            return None, 0
        return known[anchor], blocks.index(anchor ^ seed) + 1

    def _forget(self, context: LatestTurn) -> None:
        del self._idle[context]
        for anchor in context.anchors:
            if self._by_anchor.get(anchor) is context:
                del self._by_anchor[anchor]


def name_of(request: Request, settings: SessionSettings) -> str | None:
    """What the client calls the request's session, if anything."""
    headers = request.headers
    if settings.header and (name := headers.get(settings.header)):
        return name
    for header, sub_header in _NAMING_HEADERS:
        if header in headers:
            return "\n".join(filter(None, [headers[header], headers.get(sub_header)]))
    return key if isinstance(key := request.fields.get(NAMING_FIELD), str) else None


def hashed_name(name: str, tenant_name: str | None) -> str:
    """The id of the session that a tenant's client calls by that name."""
    return xxh3_64_hexdigest(name.encode(errors="replace"), _seed_of(tenant_name))


def _seed_of(tenant_name: str | None) -> int:
    """A hash seed for the tenant, so that its names and prefixes never match another's."""
    return xxh3_64_intdigest(tenant_name.encode()) if tenant_name else 0
