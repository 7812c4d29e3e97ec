"""Reads the fields of a request's body, with errors that name the field at fault."""

from collections.abc import Collection
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

Json = dict[str, Any]
S = TypeVar("S", bound=Struct)


class RequestError(Exception):
    def __init__(self, param: str | None, message: str, status: int = 400) -> None:
        super().__init__(message)
        self.param, self.status = param, status


def read_fields(body: bytes) -> Json:
    """The fields of a JSON body, without those that are null."""
    try:
        return without_nulls(msgspec.json.decode(body, type=Json))
    except (ValueError, RecursionError) as error:
        raise RequestError(None, f"The body is not a JSON object: {error}.") from None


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
            raise RequestError(None, f"The request is invalid: {error}.") from None
        place = place.removesuffix("`")
        raise RequestError(place, f"`{place}` is invalid: {reason}.") from None


def unsupported(param: str, kind: str, supported: str) -> RequestError:
    return RequestError(param, f"`{param}` holds `{kind}`; only {supported} is supported.")
