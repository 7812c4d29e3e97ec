"""A prompt's real token ids, and the hashes by which they meet an engine's announcements."""

from collections.abc import Mapping, Sequence
from enum import StrEnum, auto

import msgspec
from xxhash import xxh3_64_intdigest

TOKEN_BYTES = 4
"""The size of a token id, as they are packed in an `array("I")`."""


class Fallback(StrEnum):
    """Why a backend with KV events is judged by the approximate index."""

    NO_SOURCE = auto()
    DISCONNECTED = auto()
    CATCHING_UP = auto()
    PARTIAL = auto()
    NO_EVENTS = auto()
    SILENT = auto()
    MISMATCH = auto()
    NOT_TOKENIZABLE = auto()
    TOKENIZE_TIMEOUT = auto()
    TOKENIZE_FAILED = auto()


class Tokenized(msgspec.Struct, frozen=True, eq=False):
    """What came of asking for a prompt's token ids."""

    ids: bytes = b""
    blocks_by_size: Mapping[int, Sequence[int]] = {}
    took_s: float = 0.0
    fallback: Fallback | None = None

    @property
    def num_tokens(self) -> int:
        return len(self.ids) // TOKEN_BYTES


def root_hash(adapter: str | None) -> int:
    """What a prompt's first block follows. Each LoRA adapter has a cache of its own."""
    return xxh3_64_intdigest((adapter or "").encode())


def mark_of(extra_keys: Sequence[object]) -> bytes:
    """Sets a block apart from others with the same tokens: a cache salt, an image's digest."""
    return msgspec.msgpack.encode(extra_keys) if extra_keys else b""


def hash_tokens(link: int, ids: bytes, block_tokens: int, marks: Mapping[int, bytes]) -> list[int]:
    """One hash for each whole block, chained from `link`. `marks` is by position among them."""
    size = block_tokens * TOKEN_BYTES
    pieces = [ids[start : start + size] for start in range(0, len(ids) - size + 1, size)]
    for position, mark in marks.items():
        if position < len(pieces):
            pieces[position] += mark
    return [link := xxh3_64_intdigest(piece, link) for piece in pieces]
