"""A workload's requests, as lengths and shared pieces from which text is made when needed."""

from functools import cache, lru_cache
from itertools import accumulate
from random import Random
from typing import Annotated, NamedTuple

from msgspec import Meta

from proxy.protocol.routes import CHAT
from tracing.records import Brief
from tracing.timeline import Timeline

# Each word with its space is one token, in common vocabularies and in the simulated server.
WORDS = (
    " the and for you not are but all can her was one our out day get has him his how man new now"
    " old see two way who boy did its let put say she too use act add age ago air arm art ask bad"
    " bag bed big bit box bus buy car cat cup cut dog dry ear eat"
)
_WORD_BYTES = 4
_POOL_WORDS = 1 << 16
_LABEL_WORDS = 8

SESSION_HEADER = "x-session-id"

TokenCount = Annotated[int, Meta(ge=0, le=10_000_000)]
"""A length that a trace or a file of sessions may give."""


class LabError(Exception):
    """An error in a command's input or run, with a message for the user."""


class Piece(NamedTuple):
    """A stretch of a prompt. Pieces with the same id have the same text."""

    id: int
    num_tokens: int

    @classmethod
    def unique(cls, number: int, num_tokens: int) -> "Piece":
        """A piece that no other prompt has.

        Its id is negative, unlike those in traces. It is below -2, which Python hashes like -1.
        """
        return cls(-3 - number, num_tokens)


class Job(NamedTuple):
    """One request of a workload."""

    at_s: float
    pieces: tuple[Piece, ...]
    output_tokens: int
    streamed: bool = True
    follows: int | None = None
    """The index of the job whose end `at_s` counts from. None means the start of the run."""
    tenant: str = ""
    session: str = ""
    """If set, it is sent as the header `SESSION_HEADER`."""
    num_system_pieces: int = 0
    """How many of the pieces make up the system prompt."""
    model: str | None = None
    headers: tuple[tuple[str, str], ...] = ()
    fields: tuple[tuple[str, object], ...] = ()
    """More keys for its body."""

    @property
    def all_headers(self) -> list[tuple[str, str]]:
        return [*self.headers, *([(SESSION_HEADER, self.session)] if self.session else [])]

    @property
    def opens_batch(self) -> bool:
        return not (self.at_s or self.streamed) and self.follows is None

    @property
    def prompt_tokens(self) -> int:
        return sum(piece.num_tokens for piece in self.pieces)

    def text(self, salt: int = 0) -> str:
        """The prompt. Different salts share no text, so a run cannot warm the next one's cache."""
        return "".join([_text_of(piece, salt) for piece in self.pieces])

    def messages(self, salt: int = 0) -> list[dict[str, str]]:
        """The prompt as a chat. The last piece is always the user's, as chat templates require."""
        cut = min(self.num_system_pieces, len(self.pieces) - 1)
        parts = {"system": self.pieces[:cut], "user": self.pieces[cut:]}
        return [
            {"role": role, "content": self._replace(pieces=pieces).text(salt)}
            for role, pieces in parts.items()
            if pieces
        ]

    def timeline(self, index: int, now: float) -> Timeline:
        return Timeline(
            request_id=str(index),
            method="POST",
            route=CHAT.path,
            operation=CHAT.operation,
            arrived_at=now,
            arrived_unix_ns=0,
            model=self.model,
            streamed=self.streamed,
            tenant=self.tenant or None,
            estimated_prompt_tokens=self.prompt_tokens,
            prefix=self.prefix,
        )

    def prefix(self) -> tuple[list[int], list[int]]:
        """The chained hash and the length of each piece, for the job's record."""
        hashes = accumulate(self.pieces, lambda link, piece: hash((link, piece)) % 2**48, initial=0)
        return list(hashes)[1:], [piece.num_tokens for piece in self.pieces]


def ended_at_s(record: Brief) -> float:
    """When a request ended, on the run's clock."""
    return record.arrived_s + record.ended_ms / 1000


@lru_cache(maxsize=512)
def _text_of(piece: Piece, salt: int) -> str:
    number, size = hash((piece.id, salt)), piece.num_tokens * _WORD_BYTES
    pool = _pool()
    # Two short slices come first, so that any two pieces differ within their first few words.
    first, second, third = ((number >> shift) % _POOL_WORDS * _WORD_BYTES for shift in (0, 16, 32))
    cut = _LABEL_WORDS // 2 * _WORD_BYTES
    text = pool[first : first + cut] + pool[second : second + cut] + pool[third : third + size]
    return (text * -(-size // len(text)))[:size]


@cache
def _pool() -> str:
    return "".join(f" {word}" for word in Random(0).choices(WORDS.split(), k=_POOL_WORDS)) * 2
