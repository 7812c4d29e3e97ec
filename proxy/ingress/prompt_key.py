"""Flattens a prompt of any API into the bytes by which it is sized and hashed.

The order is that in which chat templates lay a prompt out, so turn N's key leads turn N+1's.
"""

from array import array
from itertools import takewhile
from typing import Any

import msgspec
from xxhash import xxh3_64_intdigest, xxh3_128_digest

from policies.api.request import Prompt
from policies.kv_cache.prefix_hashes import hash_blocks

ATTACHMENT_TOKENS = 768

_BYTES_PER_TOKEN = 4
_ATTACHMENT_TYPES = frozenset(
    {"image", "image_url", "image_embeds", "input_image", "input_audio", "audio_url", "video_url"}
    | {"file", "input_file", "document"}
)
# None of these becomes tokens, and clients move cache_control from turn to turn.
_SKIPPED_FIELDS = frozenset({"role", "type", "cache_control", "signature", "encrypted_content"})
# Claude Code opens with a block that changes on every request. vLLM drops it.
_BILLING_BLOCK = "x-anthropic-billing-header"


def read_prompt(body: dict[str, Any]) -> tuple[Prompt, bytes]:
    """The prompt's sizes and hashes, and the key that they were taken from."""
    turns: Any = body.get("messages") or body.get("input") or body.get("prompt")
    if isinstance(turns, str) and "input" in body:
        turns = {"role": "user", "content": turns}  # as a later turn will spell it
    opening = list(takewhile(_is_system_message, turns)) if isinstance(turns, list) else []

    key = _Key()
    if tools := body.get("tools"):
        key.parts.append(msgspec.json.encode(tools))  # templates print tools in the order given
    system_start = len(key.parts)
    key.add([body.get("system"), body.get("instructions"), *opening])
    system_hash = xxh3_64_intdigest(b"".join(key.parts[system_start:]))
    key.add(turns[len(opening) :] if opening else turns)

    data = b"\n".join(key.parts)
    namespace = msgspec.json.encode([body.get("model"), body.get("cache_salt")])
    prompt = Prompt(
        text_bytes=len(data) - key.other_bytes,
        other_tokens=key.other_tokens,
        key_bytes=len(data),
        blocks=hash_blocks(namespace, data),
        system_hash=system_hash,
    )
    return prompt, data


def _is_system_message(turn: object) -> bool:
    return isinstance(turn, dict) and turn.get("role") in ("system", "developer")


class _Key:
    def __init__(self) -> None:
        self.parts: list[bytes] = []
        self.other_tokens = self.other_bytes = 0

    def add(self, value: object) -> None:
        if isinstance(value, str):
            if not value.startswith(_BILLING_BLOCK):
                self.parts.append(value.encode(errors="replace"))
        elif isinstance(value, dict):
            self._add_object(value)
        elif isinstance(value, list):
            if not (value and type(value[0]) is int and self._add_token_ids(value)):
                for item in value:
                    self.add(item)
        elif value is not None:
            self.parts.append(str(value).encode())

    def _add_object(self, fields: dict[str, object]) -> None:
        names = sorted(fields.keys() - _SKIPPED_FIELDS)
        if _is_attachment(fields):
            digest = xxh3_128_digest(msgspec.json.encode([fields[name] for name in names]))
            # Stretched to the room that its tokens take, so bytes stay in step with tokens.
            repeats = ATTACHMENT_TOKENS * _BYTES_PER_TOKEN // len(digest)
            self._add_other(digest * repeats, ATTACHMENT_TOKENS)
            return
        self.add(fields.get("role"))
        for name in names:
            self.add(fields[name])

    def _add_token_ids(self, ids: list[int]) -> bool:
        try:
            self._add_other(array("I", ids).tobytes(), len(ids))
        except (TypeError, OverflowError):
            return False
        return True

    def _add_other(self, data: bytes, num_tokens: int) -> None:
        self.parts.append(data)
        self.other_bytes += len(data)
        self.other_tokens += num_tokens


def _is_attachment(fields: dict[str, object]) -> bool:
    source, kind = fields.get("source"), fields.get("type")
    if isinstance(source, dict) and source.get("type") in ("text", "content"):
        return False
    return "image_url" in fields or (isinstance(kind, str) and kind in _ATTACHMENT_TYPES)
