"""The event batches of vLLM and SGLang. An event is a map, or in older versions an array."""

from typing import Annotated, Any

import msgspec

# Names are bounded in length, so that a limit on the number of blocks also limits memory.
_Name = int | Annotated[bytes, msgspec.Meta(max_length=64)]
_TokenId = Annotated[int, msgspec.Meta(ge=0, lt=2**32)]
# This is a list because a tuple of bounded items in a union crashes msgspec 0.23's garbage
# collection.
_Pair = Annotated[list[int], msgspec.Meta(min_length=2, max_length=2)]


class BlockStored(msgspec.Struct, tag="BlockStored"):
    block_hashes: list[_Name]
    parent_block_hash: _Name | None
    token_ids: list[_TokenId | _Pair]
    """The token ids. Under EAGLE, SGLang sends pairs, of which `decode_event` keeps the first."""
    block_size: Annotated[int, msgspec.Meta(ge=0)]
    lora_id: int | None = None
    medium: str | None = None
    lora_name: Annotated[str, msgspec.Meta(max_length=1024)] | None = None
    extra_keys: list[list[Any] | None] | None = None
    group_idx: int | None = None
    kv_cache_spec_kind: str | None = None


class BlockRemoved(msgspec.Struct, tag="BlockRemoved"):
    block_hashes: list[_Name]
    medium: str | None = None
    group_idx: int | None = None


class AllBlocksCleared(msgspec.Struct, tag="AllBlocksCleared"):
    pass


Event = BlockStored | BlockRemoved | AllBlocksCleared


class SaltedBlockStored(BlockStored, tag="BlockStored"):
    """The map form of the event, with SGLang's salt field. vLLM puts the salt in `extra_keys`."""

    cache_salt: str | None = None


class _StoredArray(BlockStored, array_like=True):
    pass


class _RemovedArray(BlockRemoved, array_like=True):
    pass


class _ClearedArray(AllBlocksCleared, array_like=True):
    pass


class _Batch(msgspec.Struct, array_like=True):
    """A batch of events. Its trailing rank is ignored, as each rank has its own publisher."""

    ts: float
    events: list[msgspec.Raw]


_BATCHES = msgspec.msgpack.Decoder(_Batch)
_MAPS = msgspec.msgpack.Decoder(SaltedBlockStored | BlockRemoved | AllBlocksCleared)
_ARRAYS = msgspec.msgpack.Decoder(_StoredArray | _RemovedArray | _ClearedArray)
_ARRAY_OPENINGS = frozenset([*range(0x90, 0xA0), 0xDC, 0xDD])


def split_batch(payload: bytes) -> list[msgspec.Raw]:
    """The batch's events, still encoded. Raises ValueError, as `decode_event` does."""
    return _BATCHES.decode(payload).events


def decode_event(raw: msgspec.Raw) -> Event:
    event: Event = (_ARRAYS if memoryview(raw)[0] in _ARRAY_OPENINGS else _MAPS).decode(raw)
    if isinstance(event, BlockStored) and event.token_ids and isinstance(event.token_ids[0], list):
        event.token_ids = [each[0] if isinstance(each, list) else each for each in event.token_ids]
    return event
