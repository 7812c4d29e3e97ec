"""Reads the fields of a request's body, with errors that name the field at fault."""

from collections.abc import Collection
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Struct

Json = dict[str, Any]
S = TypeVar("S", bound=Struct)
ToolName = Annotated[str, Meta(pattern=r"\A[\w.:/-]{1,128}\Z")]


class InvalidRequestError(Exception):
    def __init__(self, param: str | None, message: str, status: int = 400) -> None:
        super().__init__(message)
        self.param, self.status = param, status


def read_fields(body: bytes) -> Json:
    """The fields of a JSON body, without those that are null."""
    try:
        return without_nulls(msgspec.json.decode(body, type=Json))
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(None, f"The body is not a JSON object: {error}.") from None


def without_nulls(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


def without(fields: Json, *names: Collection[str]) -> Json:
    return {name: value for name, value in fields.items() if not any(name in n for n in names)}


def convert(fields: Json, kind: type[S]) -> S:
    try:
        return msgspec.convert(fields, kind)
    except msgspec.ValidationError as error:
        reason, is_nested, place = str(error).rpartition(" - at `$.")
        if not is_nested:
            raise InvalidRequestError(None, f"The request is invalid: {error}.") from None
        place = place.removesuffix("`")
        raise InvalidRequestError(place, f"`{place}` is invalid: {reason}.") from None


def unsupported(param: str, kind: str, supported: str) -> InvalidRequestError:
    return InvalidRequestError(param, f"`{param}` holds `{kind}`; only {supported} is supported.")


def required(fields: Json, name: str) -> Json:
    if name not in fields:
        raise InvalidRequestError(name, f"`{name}` is required.")
    return fields


class Part(Struct):
    type: str
    text: str = ""


def text_of(content: str | list[Part] | None, param: str) -> str:
    if not isinstance(content, list):
        return content or ""
    for part in content:
        if part.type not in ("text", "input_text", "output_text", "reasoning_text"):
            raise unsupported(param, part.type, "text")
    return "\n".join(part.text for part in content)
