"""Finds the fields of a multipart form, such as the model of an audio upload."""

import contextlib
import math

from python_multipart import create_form_parser
from python_multipart.multipart import Field


def form_fields(data: bytes, content_type: str) -> dict[str, str]:
    """The text of each field by its name, as far as the form can be read. Files are left out."""
    found: list[Field] = []
    headers = {"Content-Type": content_type.encode(errors="replace")}
    with contextlib.suppress(ValueError):
        in_memory = {"MAX_MEMORY_FILE_SIZE": math.inf}  # an upload must never reach the disk
        create_form_parser(headers, found.append, None, in_memory).write(data)
    return {
        (each.field_name or b"").decode(errors="replace"): (each.value or b"").decode(
            errors="replace"
        )
        for each in found
    }
