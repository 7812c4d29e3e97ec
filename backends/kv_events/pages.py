"""Joins SGLang's pages of one token into blocks.

A hash and an index entry for each token would take too much CPU time and memory.
"""

from array import array
from typing import NamedTuple

from msgspec.structs import replace

from backends.kv_events.wire import BlockStored

BLOCK_TOKENS = 32
_NAME_BYTES = 8
# A piece takes about as much memory as this many entries of the index.
_BLOCKS_PER_PIECE = 3


class _Piece(NamedTuple):
    """The first pages of a block, or all of them."""

    parent: int | None
    """The name of the preceding block, which is the name of that block's last page."""
    names: bytes
    ids: bytes

    @property
    def num_pages(self) -> int:
        return len(self.names) // _NAME_BYTES

    def first(self, num_pages: int) -> "_Piece":
        id_bytes = len(self.ids) // self.num_pages * num_pages
        return _Piece(self.parent, self.names[: num_pages * _NAME_BYTES], self.ids[:id_bytes])


class Pages:
    def __init__(self) -> None:
        self._pieces: dict[int, _Piece] = {}
        """The pieces, by the name of their last page."""

    @property
    def memory_blocks(self) -> int:
        return len(self._pieces) * _BLOCKS_PER_PIECE

    def clear(self) -> None:
        self._pieces = {}

    def join(self, event: BlockStored) -> BlockStored:
        """The whole blocks that the pages complete. There are none if their parent was missed."""
        if len(event.token_ids) != len(event.block_hashes):
            raise ValueError("a BlockStored's tokens do not fill its blocks")
        parent, names, ids = event.parent_block_hash, array("q"), array("I")
        if parent is not None:
            if not isinstance(parent, int) or (start := self._ending_at(parent)) is None:
                return replace(event, block_hashes=[])
            if start.num_pages < BLOCK_TOKENS:
                parent = start.parent
                names.frombytes(start.names)
                ids.frombytes(start.ids)
        names.extend(event.block_hashes)  # type: ignore[arg-type]
        ids.extend(event.token_ids)  # type: ignore[arg-type]
        before = parent
        for first in range(0, len(names), BLOCK_TOKENS):
            own_names, own_ids = (each[first : first + BLOCK_TOKENS] for each in (names, ids))
            self._pieces[own_names[-1]] = _Piece(before, own_names.tobytes(), own_ids.tobytes())
            before = own_names[-1]
        block_names = names[BLOCK_TOKENS - 1 :: BLOCK_TOKENS]
        return replace(
            event,
            block_hashes=block_names.tolist(),
            parent_block_hash=parent,
            token_ids=ids[: len(block_names) * BLOCK_TOKENS].tolist(),
            block_size=BLOCK_TOKENS,
        )

    def remove(self, names: set[int | bytes]) -> None:
        """Forgets pages. If a block's first pages remain, a later prompt can go on from them."""
        for name in self._pieces.keys() & names:
            piece = self._pieces.pop(name)
            if kept := [each for each in array("q", piece.names) if each not in names]:
                self._pieces.setdefault(kept[-1], piece.first(len(kept)))

    def _ending_at(self, name: int) -> _Piece | None:
        """The piece that ends at this page. One inside a block is searched for once, then kept."""
        if name not in self._pieces:
            packed = array("q", [name]).tobytes()
            found = next(
                (each for each in reversed(self._pieces.values()) if packed in each.names), None
            )
            if found is None:
                return None
            self._pieces[name] = found.first(array("q", found.names).index(name) + 1)
        return self._pieces[name]
