"""A prompt as policies see it: its sizes, and a chain of hashes of its blocks."""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from enum import StrEnum, auto
from itertools import pairwise

import msgspec
from msgspec import Struct
from xxhash import xxh3_64_intdigest

_MAX_KEY_BYTES = 1 << 28
TOKEN_BYTES = 4
"""The size of a token id, as they are packed in an `array("I")`."""


def _block_offsets() -> list[int]:
    """The offsets of the blocks. They widen with depth, so long prompts stay cheap to index.

    The cuts depend on position alone, so a prompt's blocks lead those of any continuation.
    """
    offsets = [0]
    while (offset := offsets[-1]) < _MAX_KEY_BYTES:
        offsets.append(offset + max(128, min(offset // 16, 2048), offset // 512))
    return offsets


BLOCK_OFFSETS = _block_offsets()
BLOCK_BYTES = [end - start for start, end in pairwise(BLOCK_OFFSETS)]
_BLOCK_SLICES = [slice(start, end) for start, end in pairwise(BLOCK_OFFSETS)]


def hash_blocks(namespace: bytes, key: bytes, earlier: Sequence[int] = ()) -> list[int]:
    """One hash for each whole block of `key`. Keys in different namespaces share none.

    `earlier` are the hashes of the key's first blocks, if `key` is only what follows those.
    """
    link, start = earlier[-1] if earlier else xxh3_64_intdigest(namespace), len(earlier)
    base = BLOCK_OFFSETS[start]
    cuts = _BLOCK_SLICES[start : bisect_right(BLOCK_OFFSETS, base + len(key)) - 1]
    if base:
        cuts = [slice(cut.start - base, cut.stop - base) for cut in cuts]
    return [*earlier, *[link := xxh3_64_intdigest(key[cut], link) for cut in cuts]]


class Prompt(Struct, frozen=True):
    """The sizes and hashes of a prompt."""

    text_bytes: int = 0
    """Text whose tokens have to be estimated."""
    other_tokens: int = 0
    """Token arrays, counted, and a flat allowance for each image or other attachment."""
    key_bytes: int = 0
    """Length of the byte string that `blocks` was hashed from."""
    blocks: Sequence[int] = ()
    system_hash: int = 0
    opening_hash: int = 0
    """A hash of the first message that is not a system message, or of all of a plain prompt.

    It is the same on every turn of a conversation, whatever the model and the cache salt.
    """
    system_bytes: int = 0
    """How many of `key_bytes` are tools and the system prompt."""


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
