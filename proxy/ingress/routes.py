"""The routes that reach a backend. Nothing else does: engines leave control routes unprotected."""

import re
from collections.abc import Iterable, Iterator
from enum import Enum, auto
from typing import NamedTuple


class Api(Enum):
    """Decides how a stream is read and what an error looks like."""

    OPENAI = auto()
    RESPONSES = auto()
    ANTHROPIC = auto()


class Route(NamedTuple):
    path: str
    api: Api = Api.OPENAI
    operation: str | None = None
    """The GenAI operation name, on the routes whose prompts and answers are looked at."""

    @property
    def generates(self) -> bool:
        return self.operation not in (None, "embeddings")


CHAT = Route("/v1/chat/completions", Api.OPENAI, "chat")
INSPECTED = (
    CHAT,
    Route("/v1/completions", Api.OPENAI, "text_completion"),
    Route("/v1/responses", Api.RESPONSES, "chat"),
    Route("/v1/messages", Api.ANTHROPIC, "chat"),
    Route("/v1/embeddings", Api.OPENAI, "embeddings"),
)

_RELAYED = (
    "POST /tokenize",
    "POST /detokenize",
    "POST /v1/tokenize",
    "POST /v1/detokenize",
    "POST /v1/messages/count_tokens",
    "POST /rerank",
    "POST /v1/rerank",
    "POST /v2/rerank",
    "POST /score",
    "POST /v1/score",
    "POST /classify",
    "POST /pooling",
    "GET /v1/responses/{id}",
    "DELETE /v1/responses/{id}",
    "POST /v1/responses/{id}/cancel",
    "GET /v1/responses/{id}/input_items",
)

_STORED_RESPONSE = re.compile(r"(?<=\A/v1/responses/)[\w-]+", re.ASCII)


def api_of(path: str) -> Api:
    return Api.ANTHROPIC if path.startswith("/v1/messages") else Api.OPENAI


def stored_response_id(path: str) -> str | None:
    found = _STORED_RESPONSE.match(path, len("/v1/responses/"))
    return found[0] if found else None


class RouteTable:
    def __init__(self, extra_routes: Iterable[str] = ()) -> None:
        self._routes = {("POST", route.path): route for route in INSPECTED}
        for line in (*_RELAYED, *extra_routes):
            method, path = line.split()
            self._routes.setdefault((method, path), Route(path, api_of(path)))

    def __iter__(self) -> Iterator[tuple[str, str]]:
        """Each method and path."""
        return iter(self._routes)

    @property
    def paths(self) -> set[str]:
        return {path for _, path in self}

    def find(self, method: str, path: str) -> Route | None:
        if "{" in path:
            return None
        route = self._routes.get((method, path))
        return route or self._routes.get((method, _STORED_RESPONSE.sub("{id}", path)))
