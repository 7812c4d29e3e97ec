"""Finds the small fields of a multipart form, such as the model of an audio upload."""

import re
from email.message import Message

_MAX_PARTS = 256
_MAX_PART_BYTES = 2048
_NAME = re.compile(rb'^content-disposition:[^\r]*?;\s*name="?(\w+)"?\s*(?:;|$)', re.I | re.M)


def boundary_of(content_type: str) -> bytes | None:
    """The boundary of a multipart form, or None for any other type."""
    if not content_type.lower().startswith("multipart/form-data"):
        return None
    (header := Message())["content-type"] = content_type
    return header.get_boundary("").encode(errors="replace") or None


def form_fields(data: bytes, boundary: bytes) -> dict[str, str]:
    """The text of each small part, by its name. Files are stepped over without being copied."""
    fields, delimiter = {}, b"\r\n--" + boundary
    start = data.find(delimiter[2:])
    for _ in range(_MAX_PARTS):
        if start < 0 or (end := data.find(delimiter, start + 1)) < 0:
            break
        if end - start <= _MAX_PART_BYTES:
            head, _, value = data[start:end].partition(b"\r\n\r\n")
            if name := _NAME.search(head):
                fields[name[1].decode()] = value.decode(errors="replace")
        start = end
    return fields
