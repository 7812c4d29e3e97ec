"""Decodes no more of a JSON body than the proxy needs, in time and memory that follow its bytes.

Text is cheap to decode, but each small value becomes an object of a hundred bytes or more.
"""

import json
import re
from collections.abc import Callable
from functools import lru_cache
from itertools import islice
from random import randrange
from typing import Any, TypedDict

import msgspec
from msgspec import Raw, Struct

# A body up to this size is safe to decode, whatever it holds.
SMALL_BODY_BYTES = 2 << 20

_MAX_VALUES = 500_000
# A string, an opening bracket, or a few numbers, since token ids are cheaper than other values.
# A string need not close, or each quote inside one that does not would start a new search.
_VALUE = re.compile(rb'"(?:[^"\\]++|\\.)*+"?|[\[{tfn]|\d[\d, ]{0,15}', re.DOTALL)
_MARKS = (b",", b"[", b"{")
_MIN_LAZY_OBJECTS = 9
_MAX_SKIMMED_BYTES = 65_536
_CONVERSATION: dict[str, object] = {
    "messages": list[Raw] | str | None,
    "input": list[Raw] | str | None,
    "tools": Raw,
}


class Decoded(Struct, frozen=True):
    fields: dict[str, Any]
    is_editable: bool
    is_skimmed: bool = False
    """Whether it had too many values to decode, so that each large field was left as `Raw`."""


def decode_object(data: bytes, names: tuple[str, ...], lazy_names: tuple[str, ...]) -> Decoded:
    """The named fields of a JSON object, and perhaps others. Raises ValueError or RecursionError.

    Of `lazy_names`, the tools and each message may be left as `Raw`.
    """
    if is_crowded(data):
        fields = _decoder(names, lazy_names, Raw)(data)
        small = {name: decode(raw) for name, raw in fields.items() if len(raw) < _MAX_SKIMMED_BYTES}
        return Decoded(fields | small, is_editable=False, is_skimmed=True)
    if not _has_many_objects(data):
        lazy_names = ()  # with so few messages, reading the bytes twice would gain nothing
    try:
        return Decoded(_decoder(names, lazy_names, Any)(data), is_editable=True)
    except ValueError:
        # vLLM's parser also takes NaN and unpaired surrogates, and clients do send them.
        if not isinstance(fields := json.loads(data), dict):
            raise ValueError("it is not an object") from None
        return Decoded(fields, is_editable=False)


def decode(value: object) -> Any:
    """The value itself, or what it spells if it is `Raw`."""
    if type(value) is not Raw:
        return value
    try:
        return msgspec.json.decode(value)
    except ValueError:
        return json.loads(bytes(value))


def is_crowded(data: bytes) -> bool:
    """Whether a body has more values than are safe to decode. No model has room for so many."""
    return (
        len(data) > SMALL_BODY_BYTES
        and sum(map(data.count, _MARKS)) > _MAX_VALUES // 2
        and any(islice(_VALUE.finditer(data), _MAX_VALUES, None))
    )


def _has_many_objects(data: bytes) -> bool:
    place = 0
    return all(place := data.find(b"{", place) + 1 for _ in range(_MIN_LAZY_OBJECTS))


def estimate_values(data: bytes) -> int:
    """About how many values a body has at most, from a sample of its bytes."""
    step = randrange(48, 144)  # a fixed one could fall in step with the body's pattern
    return step * sum(map(data[randrange(step) :: step].count, _MARKS))


@lru_cache(maxsize=64)
def _decoder(
    names: tuple[str, ...], lazy_names: tuple[str, ...], kind: object
) -> Callable[[bytes], dict[str, Any]]:
    """A decoder that skips all other keys, without making objects of them."""
    types = dict.fromkeys(names, kind)
    if kind is Any:
        types |= {name: _CONVERSATION[name] for name in lazy_names}
    return msgspec.json.Decoder(TypedDict("Body", types, total=False)).decode  # type: ignore[operator]
