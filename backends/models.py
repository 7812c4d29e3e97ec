"""The models of one server, from its own list and the config, under all their names."""

from collections.abc import Collection, Iterator, Sequence
from typing import Annotated

import msgspec

from backends.settings import ANY_MODEL

ModelCard = dict[str, object]

_MAX_CARDS = 10_000
_ON_DEMAND_OWNERS = ("library", "ollama", "llama-swap")
# Cards are encoded again for clients, which fails if one is nested too deeply.
_MAX_CONTAINERS_IN_CARD = 200


class _Reply(msgspec.Struct):
    data: Annotated[list[msgspec.Raw], msgspec.Meta(max_length=_MAX_CARDS)] | None
    """The cards. Ollama gives null while it has no model."""


def read_cards(reply: bytes) -> list[ModelCard]:
    """The cards in a reply from /v1/models. Raises ValueError or RecursionError."""
    texts = [bytes(raw) for raw in msgspec.json.decode(reply, type=_Reply).data or ()]
    if any(text.count(b"[") + text.count(b"{") > _MAX_CONTAINERS_IN_CARD for text in texts):
        raise ValueError("a card has too many lists and objects")
    cards = [msgspec.json.decode(text, type=ModelCard) for text in texts]
    return [card for card in cards if isinstance(card.get("id"), str)]


class Models:
    def __init__(self, cards: Sequence[ModelCard] | None, configured: Collection[str] | None):
        self.cards = cards
        """The server's own list, or None while that has not been readable."""
        self.configured = configured
        self._by_id = {str(card["id"]): card for card in cards or ()}
        self._by_name = {name: card for card in cards or () for name in _other_names(card)}
        self._by_name |= self._by_id
        self.owner = str(cards[0].get("owned_by")) if cards else ""

    @property
    def accepted(self) -> frozenset[str] | None:
        """The names that may be sent to the server, or None if any may."""
        if self.configured:
            return None if ANY_MODEL in self.configured else frozenset(self.configured)
        return None if self.cards is None else frozenset(self._by_name)

    @property
    def unlisted(self) -> list[str]:
        """The names that the config gives the server, and that its own list lacks."""
        named = () if self.cards is None else self.configured or ()
        return sorted(set(named) - self._by_name.keys() - {ANY_MODEL})

    @property
    def advertised(self) -> list[ModelCard]:
        """The cards that clients are shown."""
        if self.configured and ANY_MODEL not in self.configured:
            names = sorted(set(self.configured).difference(self.unlisted))
        else:
            # SGLang's own clients know an adapter by the name that has its base in it.
            needed = [n for n, card in self._by_name.items() if card.get("owned_by") == "sglang"]
            names = sorted({*self._by_id, *needed})
        return [self._by_name.get(name, {"object": "model"}) | {"id": name} for name in names]

    @property
    def context_tokens(self) -> dict[str | None, int]:
        """The context length by name, where one is known. An adapter has its base model's."""
        lengths: dict[str | None, int] = {}
        for name, card in self._by_name.items():
            base = self._by_id.get(str(card.get("parent")), {})
            size = card.get("max_model_len") or base.get("max_model_len")
            if isinstance(size, int) and size > 0:
                lengths[name] = size
        return lengths

    def adapter_named(self, name: str) -> str | None:
        """The LoRA adapter that the name asks for, if it asks for one."""
        card = self._by_name.get(name, {})
        return str(card["id"]) if card.get("parent") else None

    def origin_of(self, name: str | None) -> str:
        """The name, with the checkpoint and the base model that its card gives."""
        card = self._by_name.get(name) if name else next(iter(self._by_id.values()), None)
        return " ".join(str((card or {}).get(key) or name) for key in ("id", "root", "parent"))

    def with_base(self, adapter: str) -> str:
        return f"{self._by_id[adapter]['parent']}:{adapter}"

    @property
    def are_loaded_on_demand(self) -> bool:
        """Whether a request may have to wait for its model to load, as on Ollama."""
        are_tagged = all(":" in name for name in self._by_id)
        return self.owner in _ON_DEMAND_OWNERS or (bool(self._by_id) and are_tagged)


def _other_names(card: ModelCard) -> Iterator[str]:
    """The names other than its id by which a model can be requested."""
    name = str(card["id"])
    if isinstance(parent := card.get("parent"), str):
        yield f"{parent}:{name}"  # SGLang
    if name.endswith(":latest"):
        yield name.removesuffix(":latest")  # Ollama
    if isinstance(aliases := card.get("aliases"), list):
        yield from (alias for alias in aliases if isinstance(alias, str))  # llama.cpp
