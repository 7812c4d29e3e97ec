"""The routes that reach a backend. Nothing else does: engines leave control routes unprotected."""

import re
from collections.abc import Iterable, Iterator
from enum import Enum, auto

from msgspec import Struct

from tracing.timeline import GENERATING


class Api(Enum):
    """Decides how a stream is read and what an error looks like."""

    OPENAI = auto()
    RESPONSES = auto()
    ANTHROPIC = auto()
    VLLM_TOKENS = auto()
    SGLANG_TOKENS = auto()


class Route(Struct, frozen=True):
    path: str
    api: Api = Api.OPENAI
    operation: str | None = None
    """The GenAI operation name, on the routes whose prompts and answers are looked at."""
    runs_model: bool = True
    """False on routes that only use the tokenizer, whose bodies are no work for the engine."""
    is_control: bool = False
    """Whether it changes an engine itself, so that it is an admin's order to all of them."""

    @property
    def generates(self) -> bool:
        return self.operation in GENERATING

    @property
    def takes_tokens(self) -> bool:
        """Whether it is an engine's own route, which takes token ids and `sampling_params`."""
        return self.api in _TOKEN_APIS


_TOKEN_APIS = (Api.VLLM_TOKENS, Api.SGLANG_TOKENS)

CHAT = Route("/v1/chat/completions", Api.OPENAI, "chat")
INSPECTED = (
    CHAT,
    Route("/v1/completions", Api.OPENAI, "text_completion"),
    Route("/v1/responses", Api.RESPONSES, "chat"),
    Route("/v1/messages", Api.ANTHROPIC, "chat"),
    Route("/v1/embeddings", Api.OPENAI, "embeddings"),
    Route("/inference/v1/generate", Api.VLLM_TOKENS, "text_completion"),
    Route("/generate", Api.SGLANG_TOKENS, "text_completion"),
    *(Route(path, Api.OPENAI, "rerank") for path in ("/rerank", "/v1/rerank", "/v2/rerank")),
    *(Route(path, Api.OPENAI, "score") for path in ("/score", "/v1/score")),
    Route("/classify", Api.OPENAI, "classify"),
    Route("/pooling", Api.OPENAI, "pooling"),
)

_RELAYED = (
    "POST /tokenize",
    "POST /detokenize",
    "POST /v1/tokenize",
    "POST /v1/detokenize",
    "POST /v1/messages/count_tokens",
    "GET /v1/responses/{id}",
    "DELETE /v1/responses/{id}",
    "POST /v1/responses/{id}/cancel",
    "GET /v1/responses/{id}/input_items",
)
# These also match an extra route of the same kind, such as OpenAI's /v1/responses/input_tokens.
_TOKENIZER_ENDINGS = ("tokenize", "/count_tokens", "/input_tokens")

# vLLM's and SGLang's routes that change weights, adapters, caches or whether the engine runs.
_CONTROL = re.compile(
    r"weight|lora_adapter|_cache|_memory|_profile|_distribution_record|_external_corpus|elastic_ep"
    r"|/(sleep|wake_up|pause|resume|collective_rpc|abort_requests?|(pause|continue)_generation"
    r"|set_internal_state|set_trace_level|configure_logging|freeze_gc|slow_down|pd_role_switch)$"
    r"|^/(checkpoint|fault_tolerance|hicache)/"
)

_STORED_RESPONSE = re.compile(r"(?<=\A/v1/responses/)[\w-]+", re.ASCII)


def api_of(path: str) -> Api:
    return Api.ANTHROPIC if path.startswith("/v1/messages") else Api.OPENAI


def stored_response_id(route: Route, path: str) -> str | None:
    found = "{id}" in route.path and _STORED_RESPONSE.search(path)
    return found[0] if found else None


class RouteTable:
    def __init__(self, extra_routes: Iterable[str] = ()) -> None:
        self._routes = {("POST", route.path): route for route in INSPECTED}
        for line in (*_RELAYED, *extra_routes):
            method, path = line.split()
            runs_model = not path.endswith(_TOKENIZER_ENDINGS)
            route = Route(path, api_of(path), None, runs_model, bool(_CONTROL.search(path)))
            self._routes.setdefault((method, path), route)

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
