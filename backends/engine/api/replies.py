"""The base class and helpers that the replies of all the APIs share."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from http import HTTPStatus

import msgspec

from backends.chat_apis.fields import InvalidRequestError, Json
from backends.engine.api.generation import Generation
from backends.engine.engine import Engine
from backends.engine.sequence import TokenLogprobs


class Reply(ABC):
    """One API. It translates requests into the engine's own, and writes a generation as a reply."""

    def __init__(self, engine: Engine, generation: Generation, fields: Json) -> None:
        """`fields` are those that the client sent."""
        self._tokenizer = engine.tokenizer
        self._model = engine.model_name
        self._generation = generation
        self._request = generation.request
        self._fields = fields
        self._id = uuid.uuid4().hex
        self._created = int(time.time())

    @staticmethod
    @abstractmethod
    def translate(fields: Json) -> Json:
        """The fields of the `GenerateRequest` that asks for the same."""

    @abstractmethod
    async def whole(self) -> Json: ...

    @abstractmethod
    def events(self) -> AsyncIterator[bytes]: ...

    @staticmethod
    def error(error: InvalidRequestError) -> Json:
        kind = HTTPStatus(error.status).phrase.replace(" ", "").removesuffix("Error") + "Error"
        fields = {"message": str(error), "type": kind, "param": error.param, "code": error.status}
        return {"error": fields}

    @abstractmethod
    def error_event(self, error: InvalidRequestError) -> bytes:
        """The last event of a stream that has failed."""

    def _logprobs_entry(self, token: int, logprobs: TokenLogprobs) -> Json:
        top = [self._scored(*each) for each in logprobs.top]
        return self._scored(token, logprobs.chosen) | {"top_logprobs": top}

    def _scored(self, token: int, logprob: float) -> Json:
        data = self._tokenizer.token_bytes(token)
        return {"token": data.decode(errors="replace"), "logprob": logprob, "bytes": list(data)}


def new_id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex[:24]}"


def data_event(fields: Json) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(fields)


def named_event(name: str, **fields: object) -> bytes:
    return b"event: %b\n%b" % (name.encode(), data_event({"type": name, **fields}))
