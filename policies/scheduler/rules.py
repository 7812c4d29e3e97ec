"""The policies and limits in force: all that a reload replaces in the scheduler."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, Generic, Literal, NamedTuple, TypeVar

from msgspec import Meta
from xxhash import xxh3_64_intdigest

from policies.api.classes import DEFAULT_CLASSES, RequestClass
from policies.api.policy import (
    AdmissionPolicy,
    Classifier,
    Policy,
    QueuePolicy,
    RoutingPolicy,
    State,
)
from policies.api.request import Stage
from policies.api.settings import Count, NonNegativeFloat, PositiveFloat, Settings
from policies.kv_cache.approximate import PrefixIndexSettings
from policies.kv_cache.sessions import NAMING_FIELD, SessionSettings

ModelName = Annotated[str, Meta(pattern=r"\A[!-~]+\Z", description="a name without spaces")]
P = TypeVar("P", bound=Policy, covariant=True)

SplitMode = Literal["auto", "always", "never"]

# It ends before a stream's first heartbeat, so that the refusal is a real 429.
_USUAL_WAIT_S = 45.0


class AliasTarget(Settings, frozen=True):
    model: ModelName
    weight: NonNegativeFloat = 1.0


class Alias(Settings, frozen=True):
    name: ModelName
    targets: Annotated[tuple[AliasTarget, ...], Meta(min_length=1)]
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

        def distance(target: AliasTarget) -> float:
            drawn = xxh3_64_intdigest(f"{self.name} {target.model}".encode(), conversation)
            return -math.log((drawn + 1) / 2**64) / target.weight

        targets = sorted((each for each in self.targets if each.weight), key=distance)
        return tuple(dict.fromkeys([*(each.model for each in targets), *self.fallbacks]))


@dataclass(frozen=True)
class Named(Generic[P]):
    """A policy, and the name by which the config chose it."""

    name: str
    policy: P

    @property
    def is_plugin(self) -> bool:
        return not type(self.policy).__module__.startswith("policies.")

    def defines(self, method: str, base: type[Policy] = Policy) -> bool:
        return getattr(type(self.policy), method) is not getattr(base, method)


class QueueLimits(Settings, frozen=True):
    max_waiting: Count = 10_000
    max_wait_s: PositiveFloat = _USUAL_WAIT_S
    no_backend_wait_s: NonNegativeFloat = 5.0
    max_slot_wait_s: PositiveFloat = 1800.0

    def long_wait_s(self, own_limit_s: float) -> float:
        """The limit of a wait that has its own. Asking for quicker refusals shortens it too."""
        return min(own_limit_s, self.max_wait_s) if self.max_wait_s < _USUAL_WAIT_S else own_limit_s


class StandIns(NamedTuple):
    """The policies that decide in place of one that fails."""

    classifier: Classifier
    queue: QueuePolicy
    routing: RoutingPolicy


@dataclass(frozen=True, kw_only=True)
class Rules:
    classifier: Named[Classifier]
    admission: Sequence[Named[AdmissionPolicy]] = ()
    queue: Named[QueuePolicy]
    routing: Named[RoutingPolicy]
    stand_ins: StandIns
    pool_routing: Mapping[Stage, Named[RoutingPolicy]] = field(default_factory=dict)
    """The routing of a disaggregated request's stages, where that differs from `routing`."""
    split_mode: SplitMode = "auto"
    classes: Sequence[RequestClass] = DEFAULT_CLASSES
    limits: QueueLimits = QueueLimits()
    prefix_index: PrefixIndexSettings = PrefixIndexSettings()
    sessions: SessionSettings = SessionSettings()
    start_s: float = 0.0
    """How long a new backend takes to start, by which `backends_needed` leads a rising load."""
    aliases: Mapping[str, Alias] = field(default_factory=dict)
    local_tenants: frozenset[str] = frozenset()
    """The tenants that are kept off hosted backends."""
    top_priority: int | None = None
    """The highest priority that the config gives a request, or None if it gives all the same."""

    @cached_property
    def policies(self) -> list[Named[Policy]]:
        routing = self.routing, *self.pool_routing.values()
        return [self.classifier, *self.admission, self.queue, *routing]

    @cached_property
    def body_fields(self) -> tuple[str, ...]:
        """The keys of a body that any policy asks for, and the one that can name a session."""
        asked = (key for named in self.policies for key in named.policy.body_fields)
        return tuple(dict.fromkeys([NAMING_FIELD, *asked]))

    def inherit_state(self, earlier: "Rules") -> None:
        """Hands each policy the `state` of the one that had its name and class before."""
        left = list(earlier.policies)
        for heir in self.policies:
            kind = heir.name, type(heir.policy).__name__
            if found := next((e for e in left if (e.name, type(e.policy).__name__) == kind), None):
                left = [each for each in left if each is not found]
                # A plugin may use the name for something of its own.
                if isinstance(heir.policy.state, State) and isinstance(found.policy.state, State):
                    heir.policy.state.update(found.policy.state)
