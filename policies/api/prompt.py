"""A prompt as policies see it: its sizes, and a chain of hashes of its blocks."""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from enum import StrEnum, auto
from itertools import pairwise
from typing import NamedTuple

import msgspec
from msgspec import Struct
from xxhash import xxh3_64_intdigest

_MAX_KEY_BYTES = 1 << 28
NOMINAL_ATTACHMENT_TOKENS = 768
"""What an attachment is taken to cost until usage has shown better."""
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


class Attachment(NamedTuple):
    """A kind of attachment. Those of one kind are expected to take about as many tokens."""

    medium: str
    """`image`, `video`, `audio`, `file` or `embeds`."""
    size: int
    """The bit length of its number of bytes, or 0 if the request only links to it."""


class Size(Struct, frozen=True):
    """What the walk over a body finds. Limits, routing, context fit and usage all go by it."""

    text_bytes: int = 0
    """Text whose tokens have to be estimated."""
    num_token_ids: int = 0
    attachments: Sequence[tuple[Attachment, int]] = ()
    """Each kind of attachment, with how many it has."""
    longest_share: float = 1.0
    """The share of all this that is in the longest sequence, if the request is a batch."""

    @property
    def is_plain_text(self) -> bool:
        return not (self.num_token_ids or self.attachments)


class Prompt(Size, frozen=True):
    """The size and the hashes of a prompt."""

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
