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

from policies.api.prompt import BLOCK_OFFSETS, NOMINAL_ATTACHMENT_TOKENS, Attachment, hash_blocks

# An attachment takes the room of its nominal tokens, so that bytes stay in step with tokens.
_ATTACHMENT_BYTES = 4 * NOMINAL_ATTACHMENT_TOKENS
# Later attachments are not stretched, or a few bytes of body would make kilobytes of key.
_MAX_STRETCHED_BYTES = 512 * _ATTACHMENT_BYTES
# No link is this long, and hardly any inline data is shorter.
_MAX_LINK_BYTES = 2048
MEDIA = {
    **dict.fromkeys(("image", "image_url", "input_image", "image_data"), "image"),
    **dict.fromkeys(("video", "video_url", "input_video", "video_data"), "video"),
    **dict.fromkeys(("audio", "audio_url", "input_audio", "audio_data"), "audio"),
    **dict.fromkeys(("file", "input_file", "document"), "file"),
    **dict.fromkeys(("image_embeds", "audio_embeds", "video_embeds", "prompt_embeds"), "embeds"),
}
"""The medium of an attachment, by its type or by the key that holds it."""
# These keys are too common in a tool's arguments to mark an attachment by themselves.
_BARE = MEDIA.keys() - {"image", "video", "audio", "file", "document"}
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
    num_token_ids: int = 0
    attachments: dict[Attachment, int] = {}
    other_bytes: int = 0
    """The bytes that stand for token ids and attachments."""
    system_bytes: int = 0
    opening_hash: int = 0
    billing_line: str = ""

    @property
    def size_bytes(self) -> int:
        between_parts = max(0, len(self.parts) - 1)
        return BLOCK_OFFSETS[len(self.blocks)] + sum(map(len, self.parts)) + between_parts

    def copy(self) -> "Key":
        return msgspec.structs.replace(
            self, parts=self.parts.copy(), attachments=self.attachments.copy()
        )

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
        self.other_bytes += other.other_bytes
        self.count_again(other, 1)

    def count_again(self, other: "Key", times: int) -> None:
        """Counts another key's token ids and attachments that many times, without its bytes."""
        self.num_token_ids += times * other.num_token_ids
        for kind, count in other.attachments.items():
            self.attachments[kind] = self.attachments.get(kind, 0) + times * count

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

    def add_attachments(self, medium: str, given: object) -> None:
        """Adds what a body gives apart from its text: one attachment, or lists of them."""
        if isinstance(given, list):
            for each in given:
                self.add_attachments(medium, each)
        elif given:
            spelt = msgspec.json.encode(given)
            self._add_attachment(_kind(medium, spelt), spelt)

    def _add_attachment(self, kind: Attachment, identity: bytes) -> None:
        self.attachments[kind] = self.attachments.get(kind, 0) + 1
        data = xxh3_128_digest(identity)
        if self.other_bytes < _MAX_STRETCHED_BYTES:
            data *= _ATTACHMENT_BYTES // len(data)
        self._add_other(data)

    def _add_object(self, fields: dict[str, object]) -> None:
        names = sorted(fields.keys() - _SKIPPED_FIELDS)
        if medium := _medium_of(fields):
            spelt = msgspec.json.encode([fields[name] for name in names])
            # With a `uuid`, vLLM knows an attachment by that alone, and its data may be left out.
            uuid = fields.get("uuid")
            self._add_attachment(_kind(medium, spelt), msgspec.json.encode(uuid) if uuid else spelt)
            return
        if "role" in fields:
            self.add(fields["role"])
        for name in names:
            self.add(fields[name])

    def _add_token_ids(self, ids: list[int]) -> bool:
        try:
            self._add_other(array("I", ids).tobytes())
        except (TypeError, OverflowError):
            return False
        self.num_token_ids += len(ids)
        return True

    def _add_other(self, data: bytes) -> None:
        self.parts.append(data)
        self.other_bytes += len(data)


def _kind(medium: str, spelt: bytes) -> Attachment:
    return Attachment(medium, len(spelt).bit_length() if len(spelt) > _MAX_LINK_BYTES else 0)


def _without_mark(tool: object) -> object:
    if isinstance(tool, dict) and "cache_control" in tool:
        return {name: value for name, value in tool.items() if name != "cache_control"}
    return tool


def _medium_of(fields: dict[str, object]) -> str | None:
    """The medium, if the object is an attachment. One without a type is known by its keys."""
    kind, source = fields.get("type"), fields.get("source")
    if kind is None:
        return (
            None
            if "role" in fields
            else next((MEDIA[name] for name in fields if name in _BARE), None)
        )
    if isinstance(source, dict) and source.get("type") in ("text", "content"):
        return None
    return MEDIA.get(kind) if type(kind) is str else None
