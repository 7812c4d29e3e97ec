"""Walks over a body of any route, for the size and the prefix hashes of its prompt.

Of a conversation, only the new messages are decoded. Nearly all of an agent's turn was sent a turn
ago, so the state of the key is kept at checkpoints. They are found by a hash of the messages' raw
bytes, and only save time: the result is the same without them.
"""

import re
from array import array
from typing import Any

import msgspec
from cachetools import LRUCache
from msgspec import Raw
from msgspec.structs import replace
from xxhash import xxh3_64_intdigest

from policies.api.prompt import Prompt
from proxy.ingress.prompt_key import MEDIA, Key
from proxy.protocol.json_body import decode
from proxy.protocol.routes import Route

_TURN_FIELDS = ("messages", "input", "prompt", "token_ids", "input_ids", "text")
# A reranker or a scorer joins the first of these to each of the second.
_PAIR_FIELDS = ("query", "queries", "text_1", "data_1"), ("documents", "items", "text_2", "data_2")
_ATTACHMENT_FIELDS = ("image_data", "video_data", "audio_data", "prompt_embeds")
# These keep prefixes apart, beside the model and the salt. In `features`, vLLM's token route names
# the attachments whose places are among the token ids.
_NAMESPACE_FIELDS = ("lora_path", "extra_key", "features")
PROMPT_FIELDS = (
    *(*_TURN_FIELDS, *_PAIR_FIELDS[0], *_PAIR_FIELDS[1], *_ATTACHMENT_FIELDS, *_NAMESPACE_FIELDS),
    *("tools", "system", "instructions", "cache_salt"),
)

_DATA_URL = re.compile(r"data:(image|video|audio)/[\w.+-]{1,64};base64,")

_MESSAGES_PER_CHECKPOINT = 8
# The last one is lost when a client takes its cache_control mark off a message, so two are kept.
_NUM_KEPT = 2
_NUM_SOUGHT = 16
_MAX_CHECKPOINTS_BYTES = 16 << 20

_checkpoints: LRUCache[int, Key] = LRUCache(
    _MAX_CHECKPOINTS_BYTES, lambda key: 400 + 24 * len(key.blocks) + sum(map(len, key.parts))
)


def read_prompt(
    body: dict[str, Any], route: Route, keeps_billing_line: bool = False
) -> tuple[Prompt, bytes]:
    """The prompt's size and hashes, and the last bytes that they were taken from."""
    if route.operation != "chat":
        return _read_sequences(body)
    system, turns = Key(), _turns_of(body)
    system.add(body.get("system"))
    system.add(body.get("instructions"))
    num_system, opening = 0, None
    for turn in map(decode, turns):
        if not (isinstance(turn, dict) and turn.get("role") in ("system", "developer")):
            opening = turn
            break
        system.add(turn)
        num_system += 1
    turns, system_hash = turns[num_system:], system.digest_from(0)

    billing_line = system.billing_line if keeps_billing_line else ""
    namespace, tools = _namespace_of(body, billing_line), body.get("tools")
    ids = _checkpoint_ids(turns, tools, namespace, system_hash)
    key, num_read = _last_checkpoint(ids) or (_begin_key(decode(tools), system, opening), 1)
    for count in list(ids)[-_NUM_KEPT:]:
        if count > num_read:
            for turn in turns[num_read:count]:
                key.add(decode(turn))
            key.hash_parts(namespace)
            _checkpoints[ids[count]], num_read = key.copy(), count
    for turn in turns[num_read:]:
        key.add(decode(turn))

    return _finished(key, namespace, system_hash)


def _read_sequences(body: dict[str, Any]) -> tuple[Prompt, bytes]:
    """Reads a prompt, a batch of them, or pairs of a query and a document."""
    key, shared = Key(), Key()
    for name in _ATTACHMENT_FIELDS:
        if name in body:
            key.add_attachments(MEDIA[name], body[name])
    queries, documents = (_sequences_of(body, names) for names in _PAIR_FIELDS)
    sequences: list[Any] = documents or _sequences_of(body, _TURN_FIELDS)
    if len(queries) == 1:
        _add_sequence(shared, queries[0])
    elif len(queries) == len(documents) > 0:
        sequences = [list(pair) for pair in zip(queries, documents, strict=True)]
    key.add_key(shared)
    sizes = [0]
    for sequence in sequences:
        first_part = len(key.parts)
        _add_sequence(key, sequence)
        sizes.append(sum(map(len, key.parts[first_part:])))
    key.opening_hash = key.digest_from(0)
    # The query is in the key once, or a small body could make a huge key.
    num_repeats, shared_bytes = max(0, len(sequences) - 1), shared.size_bytes
    key.count_again(shared, num_repeats)
    prompt, last_bytes = _finished(key, _namespace_of(body), 0)
    if not num_repeats:
        return prompt, last_bytes
    text_bytes = prompt.text_bytes + num_repeats * (shared_bytes - shared.other_bytes)
    share = (shared_bytes + max(sizes)) / (len(sequences) * shared_bytes + sum(sizes) or 1)
    return replace(prompt, text_bytes=text_bytes, longest_share=share), last_bytes


def _sequences_of(body: dict[str, Any], names: tuple[str, ...]) -> list[Any]:
    """The sequences under the first of those keys. A list of ids or of messages is only one."""
    if not (given := next(filter(None, map(body.get, names)), None)):
        return []
    first = given[0] if isinstance(given, list) else 0
    return [given] if type(first) is int or (type(first) is dict and "role" in first) else given


def _add_sequence(key: Key, sequence: object) -> None:
    if type(sequence) is str and (inline := _DATA_URL.match(sequence)):
        key.add_attachments(inline[1], sequence)
    elif type(sequence) is dict and "type" not in sequence and "role" not in sequence:
        for name, value in sorted(sequence.items()):  # such as {"text": ..., "image": ...}
            if name in MEDIA:
                key.add_attachments(MEDIA[name], value)
            else:
                key.add(value)
    else:
        key.add(sequence)


def _namespace_of(body: dict[str, Any], billing_line: str = "") -> bytes:
    names = [body.get("model"), body.get("cache_salt")]
    if not body.keys().isdisjoint(_NAMESPACE_FIELDS):
        lora_path, extra_key, features = map(body.get, _NAMESPACE_FIELDS)
        names += lora_path, extra_key, features.get("mm_hashes") if type(features) is dict else None
    return msgspec.json.encode([*names, billing_line] if billing_line else names)


def _finished(key: Key, namespace: bytes, system_hash: int) -> tuple[Prompt, bytes]:
    last_bytes, key_bytes = key.hash_parts(namespace), key.size_bytes
    prompt = Prompt(
        text_bytes=key_bytes - key.other_bytes,
        num_token_ids=key.num_token_ids,
        attachments=tuple(key.attachments.items()),
        key_bytes=key_bytes,
        blocks=key.blocks,
        system_hash=system_hash,
        opening_hash=key.opening_hash,
        system_bytes=key.system_bytes,
    )
    return prompt, last_bytes


def _turns_of(body: dict[str, Any]) -> list[Any]:
    for name in _TURN_FIELDS:
        if turns := body.get(name):
            if name == "input" and isinstance(turns, str):
                return [{"role": "user", "content": turns}]  # as a later turn will spell it
            return turns if isinstance(turns, list) and type(turns[0]) is not int else [turns]
    return []


def _begin_key(tools: object, system: Key, opening: object) -> Key:
    key = Key()
    key.add_tools(tools)
    key.add_key(system)
    key.system_bytes, first_part = key.size_bytes, len(key.parts)
    if opening is not None:
        key.add(opening)
        key.opening_hash = key.digest_from(first_part)
    return key


def _last_checkpoint(ids: dict[int, int]) -> tuple[Key, int] | None:
    """The key at the last checkpoint that is known, and the number of messages in it."""
    for count in reversed(ids):
        if ids[count] in _checkpoints:
            return _checkpoints[ids[count]].copy(), count
    return None


def _checkpoint_ids(
    turns: list[Any], tools: object, namespace: bytes, system_hash: int
) -> dict[int, int]:
    """The ids of the last places for a checkpoint, by the number of messages before each."""
    counts = range(_MESSAGES_PER_CHECKPOINT, len(turns) + 1, _MESSAGES_PER_CHECKPOINT)
    if not counts or type(turns[0]) is not Raw:
        return {}
    seed = xxh3_64_intdigest(namespace + msgspec.json.encode(tools), system_hash)
    digests = memoryview(array("Q", map(xxh3_64_intdigest, turns)))
    return {count: xxh3_64_intdigest(digests[:count], seed) for count in counts[-_NUM_SOUGHT:]}
