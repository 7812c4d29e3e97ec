"""Cuts a prompt into blocks and hashes each together with all that comes before it."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import pairwise

from xxhash import xxh3_64_intdigest

_MAX_KEY_BYTES = 1 << 28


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
