"""Reads the sizes and prefix hashes of a prompt, decoding only the messages that are new.

Nearly all of an agent's turn was sent a turn ago. So the state of the key is kept at checkpoints,
which are found by a hash of the messages' raw bytes, and reading goes on from the last one that
matches. A checkpoint only saves time: the result is the same without it.
"""

from array import array
from typing import Any

import msgspec
from cachetools import LRUCache
from msgspec import Raw
from xxhash import xxh3_64_intdigest

from policies.api.prompt import Prompt
from proxy.ingress.prompt_key import Key
from proxy.protocol.json_body import decode

_TURN_FIELDS = ("messages", "input", "prompt", "token_ids", "input_ids", "text")
_NAMESPACE_FIELDS = ("lora_path", "extra_key")  # SGLang's, beside the model and the salt
PROMPT_FIELDS = (*_TURN_FIELDS, *_NAMESPACE_FIELDS, "tools", "system", "instructions", "cache_salt")

_MESSAGES_PER_CHECKPOINT = 8
# The last one is lost when a client takes its cache_control mark off a message, so two are kept.
_NUM_KEPT = 2
_NUM_SOUGHT = 16
_MAX_CHECKPOINTS_BYTES = 16 << 20

_checkpoints: LRUCache[int, Key] = LRUCache(
    _MAX_CHECKPOINTS_BYTES, lambda key: 400 + 24 * len(key.blocks) + sum(map(len, key.parts))
)


def read_prompt(body: dict[str, Any], keeps_billing_line: bool = False) -> tuple[Prompt, bytes]:
    """The prompt's sizes and hashes, and the last bytes that they were taken from."""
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

    names = [body.get("model"), body.get("cache_salt")]
    if not body.keys().isdisjoint(_NAMESPACE_FIELDS):
        names += map(body.get, _NAMESPACE_FIELDS)
    if keeps_billing_line and system.billing_line:
        names.append(system.billing_line)
    namespace, tools = msgspec.json.encode(names), body.get("tools")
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

    last_bytes, key_bytes = key.hash_parts(namespace), key.size_bytes
    prompt = Prompt(
        text_bytes=key_bytes - key.other_bytes,
        other_tokens=key.other_tokens,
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
