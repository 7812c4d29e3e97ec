"""The policies and limits in force: all that a reload replaces in the scheduler."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Generic, Literal, TypeVar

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
from policies.scheduler.aliases import Alias

P = TypeVar("P", bound=Policy, covariant=True)

SplitMode = Literal["auto", "always", "never"]


@dataclass(frozen=True)
class Named(Generic[P]):
    """A policy, and the name by which the config chose it."""

    name: str
    policy: P

    def defines(self, method: str, base: type[Policy] = Policy) -> bool:
        return getattr(type(self.policy), method) is not getattr(base, method)


class QueueLimits(Settings, frozen=True):
    max_waiting: Count = 10_000
    max_wait_s: PositiveFloat = 45.0
    """By default it ends before a stream's first heartbeat, so that the refusal is a real 429."""
    no_backend_wait_s: NonNegativeFloat = 5.0


@dataclass(frozen=True, kw_only=True)
class Rules:
    classifier: Named[Classifier]
    admission: Sequence[Named[AdmissionPolicy]] = ()
    queue: Named[QueuePolicy]
    routing: Named[RoutingPolicy]
    pool_routing: Mapping[Stage, Named[RoutingPolicy]] = field(default_factory=dict)
    """The routing of a disaggregated request's stages, where that differs from `routing`."""
    split_mode: SplitMode = "auto"
    classes: Sequence[RequestClass] = DEFAULT_CLASSES
    limits: QueueLimits = QueueLimits()
    prefix_index: PrefixIndexSettings = PrefixIndexSettings()
    sessions: SessionSettings = SessionSettings()
    aliases: Mapping[str, Alias] = field(default_factory=dict)
    top_priority: int | None = None
    """The highest priority that the config gives a request, or None if it gives all the same."""
    max_slot_wait_s: float = 1800.0
    """The longest wait in the proxy of a request that would otherwise wait in an engine."""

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
