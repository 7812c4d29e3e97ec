"""Turns the model name that a client sent into the model that is to answer."""

from collections.abc import Collection, Iterable

from msgspec.structs import replace
from xxhash import xxh3_64_intdigest

from backends.models import ModelCard
from policies.api import Request
from policies.kv_cache.sessions import name_of
from policies.scheduler.backend import Backend
from policies.scheduler.rules import Alias, Rules
from proxy.protocol.errors import UNKNOWN_MODEL, RequestError

_MAX_NAMES_SHOWN = 20


def resolved(request: Request, rules: Rules, only: Backend | None = None) -> Request:
    """The request for its conversation's version, if it asks for an alias.

    One that continues a stored response gets a version that the response's backend serves.
    """
    if (alias := rules.aliases.get(request.model or "")) is None:
        return request
    name = name_of(request, rules.sessions)
    key = xxh3_64_intdigest(name.encode(errors="replace")) if name else request.prompt.opening_hash
    models = alias.models_for(key)
    if only:
        models = (*(each for each in models if only.serves(each)), *models)[:1]
    return replace(request, model=models[0], alias=alias.name, fallbacks=models[1:])


def with_aliases(cards: list[ModelCard], aliases: Iterable[Alias]) -> list[ModelCard]:
    """The cards for /v1/models. An alias has the shortest context of its targets."""
    by_id = {card["id"]: card for card in cards}
    own: dict[object, ModelCard] = {}
    for alias in aliases:
        targets = [by_id.get(each.model, {}) for each in alias.targets if each.weight]
        card = {"id": alias.name, "object": "model", "created": 0, "owned_by": "tokenlane"}
        lengths = [size for each in targets if isinstance(size := each.get("max_model_len"), int)]
        own[alias.name] = card | ({"max_model_len": min(lengths)} if lengths else {})
    return [*own.values(), *(card for card in cards if card["id"] not in own)]


def not_found(
    model: str | None, names: Iterable[str], allowed: Collection[str] | None
) -> RequestError:
    """The error for a name that does not exist, or that the tenant may not know of."""
    shown = sorted({name for name in names if allowed is None or name in allowed})
    listed = ", ".join(f"`{name}`" for name in shown[:_MAX_NAMES_SHOWN])
    listed += ", and more in /v1/models" * (len(shown) > _MAX_NAMES_SHOWN)
    asked = f"No backend serves the model `{model}`." if model else "The request names no model."
    return UNKNOWN_MODEL.saying(f"{asked} The models are {listed}." if shown else asked)
