"""Public model names, each of which stands for weighted versions and their fallbacks."""

import math
from typing import Annotated, Literal

from msgspec import Meta
from xxhash import xxh3_64_intdigest

from policies.api.settings import NonNegativeFloat, Settings

ModelName = Annotated[str, Meta(pattern=r"\A[!-~]+\Z", description="a name without spaces")]


class Target(Settings, frozen=True):
    model: ModelName
    weight: NonNegativeFloat = 1.0


class Alias(Settings, frozen=True):
    name: ModelName
    targets: Annotated[tuple[Target, ...], Meta(min_length=1)]
    fallbacks: tuple[ModelName, ...] = ()
    fall_back_when: tuple[Literal["overloaded", "too_long"], ...] = ()
    """More reasons to fall back, beside a model being down or failing."""

    def __post_init__(self) -> None:
        if not 0 < sum(target.weight for target in self.targets) < math.inf:
            raise ValueError("at least one target needs a weight above 0, and all a finite one")
        if len({target.model for target in self.targets}) < len(self.targets):
            raise ValueError("a model is given twice among the targets")

    def models_for(self, conversation: int) -> tuple[str, ...]:
        """The models to try, in order: the conversation's version, the others, and the fallbacks.

        Weighted rendezvous hashing needs no table, so all replicas agree, and a change of weights
        moves only the conversations that it must.
        """

        def distance(target: Target) -> float:
            drawn = xxh3_64_intdigest(f"{self.name} {target.model}".encode(), conversation)
            return -math.log((drawn + 1) / 2**64) / target.weight

        targets = sorted((each for each in self.targets if each.weight), key=distance)
        return tuple(dict.fromkeys([*(each.model for each in targets), *self.fallbacks]))
