"""Flattens a prompt of any API into the bytes by which it is sized and hashed.

The order is that in which chat templates lay a prompt out, so turn N's key leads turn N+1's.
Spelling that changes no token, such as a `cache_control` mark, changes no byte of the key.
"""

import re
from array import array
from collections.abc import Sequence

import msgspec
from msgspec import Struct
from xxhash import xxh3_64_intdigest, xxh3_128_digest

from policies.api.prompt import BLOCK_OFFSETS, hash_blocks

ATTACHMENT_TOKENS = 768

_BYTES_PER_TOKEN = 4
# Later attachments are not stretched, or a few bytes of body would make kilobytes of key.
_MAX_STRETCHED_TOKENS = 512 * ATTACHMENT_TOKENS
_ATTACHMENT_TYPES = frozenset(
    {"image", "image_url", "image_embeds", "input_image", "input_audio", "audio_url", "video_url"}
    | {"file", "input_file", "document"}
)
# None of these becomes tokens, and clients move cache_control from turn to turn.
_SKIPPED_FIELDS = frozenset({"role", "type", "cache_control", "signature", "encrypted_content"})
# Claude Code opens with a line that changes on every request. A translator may join it to the
# system prompt, with or without a line break.
_BILLING_START = "x-anthropic-billing-header"
_BILLING_LINE = re.compile(
    rf"{_BILLING_START}:?(?:(?: *\w+=[^;\s]*;){{1,32}}|[^\n]{{0,256}})\s*", re.ASCII
)


class Key(Struct, gc=False):
    """A key that is being built: the blocks that are hashed so far, and the bytes after them."""

    blocks: Sequence[int] = ()
    parts: list[bytes] = []
    other_tokens: int = 0
    other_bytes: int = 0
    system_bytes: int = 0
    opening_hash: int = 0
    billing_line: str = ""

    @property
    def size_bytes(self) -> int:
        between_parts = max(0, len(self.parts) - 1)
        return BLOCK_OFFSETS[len(self.blocks)] + sum(map(len, self.parts)) + between_parts

    def copy(self) -> "Key":
        return msgspec.structs.replace(self, parts=self.parts.copy())

    def hash_parts(self, namespace: bytes) -> bytes:
        """Turns the parts into blocks, as far as they fill them, and returns their bytes."""
        data, start = b"\n".join(self.parts), BLOCK_OFFSETS[len(self.blocks)]
        self.blocks = hash_blocks(namespace, data, self.blocks)
        self.parts = self.parts and [data[BLOCK_OFFSETS[len(self.blocks)] - start :]]
        return data

    def digest_from(self, first_part: int) -> int:
        digest = 0
        for part in self.parts[first_part:]:
            digest = xxh3_64_intdigest(part, digest)
        return digest

    def add_tools(self, tools: object) -> None:
        """Adds the tools as JSON in the order given, which is how templates print them."""
        if isinstance(tools, list):
            tools = [_without_mark(tool) for tool in tools]
        if tools:
            self.parts.append(msgspec.json.encode(tools))

    def add_key(self, other: "Key") -> None:
        """Appends a key of which nothing is hashed yet."""
        self.parts += other.parts
        self.other_tokens += other.other_tokens
        self.other_bytes += other.other_bytes

    def add(self, value: object) -> None:
        if type(value) is str:
            if value.startswith(_BILLING_START) and (line := _BILLING_LINE.match(value)):
                self.billing_line, value = line[0], value[line.end() :]
                if not value:
                    return
            self.parts.append(value.encode(errors="replace"))
        elif type(value) is dict:
            if value:
                self._add_object(value)
        elif type(value) is list:
            if not (value and type(value[0]) is int and self._add_token_ids(value)):
                for item in value:
                    self.add(item)
        elif value is not None:
            self.parts.append(str(value).encode())

    def _add_object(self, fields: dict[str, object]) -> None:
        names = sorted(fields.keys() - _SKIPPED_FIELDS)
        if _is_attachment(fields):
            data = xxh3_128_digest(msgspec.json.encode([fields[name] for name in names]))
            if self.other_tokens < _MAX_STRETCHED_TOKENS:
                # It takes the room of its tokens, so that bytes stay in step with tokens.
                data *= ATTACHMENT_TOKENS * _BYTES_PER_TOKEN // len(data)
            self._add_other(data, ATTACHMENT_TOKENS)
            return
        if "role" in fields:
            self.add(fields["role"])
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


def _without_mark(tool: object) -> object:
    if isinstance(tool, dict) and "cache_control" in tool:
        return {name: value for name, value in tool.items() if name != "cache_control"}
    return tool


def _is_attachment(fields: dict[str, object]) -> bool:
    kind = fields.get("type")
    if not ("image_url" in fields or (type(kind) is str and kind in _ATTACHMENT_TYPES)):
        return False
    source = fields.get("source")
    return not (isinstance(source, dict) and source.get("type") in ("text", "content"))
