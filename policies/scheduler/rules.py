"""The policies in force, called so that a faulty one costs no request."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from policies.api.classes import DEFAULT_CLASSES, RequestClass
from policies.api.policy import (
    AdmissionPolicy,
    Choice,
    Context,
    Hold,
    Policy,
    QueuePolicy,
    Refusal,
    RoutingPolicy,
)
from policies.api.request import Request, Stage
from policies.builtin.queue_order import Fifo
from policies.builtin.routing import PrefixLoad
from policies.kv_cache.approximate import PrefixIndexSettings
from policies.scheduler.backend import BackendView
from policies.scheduler.pools import Mode
from policies.settings import Count, NonNegativeFloat, PositiveFloat, Settings

P = TypeVar("P", bound=Policy)

_MIN_HOLD_S = 0.005


@dataclass(frozen=True)
class Named(Generic[P]):
    name: str
    policy: P


class QueueLimits(Settings, frozen=True):
    max_waiting: Count = 10_000
    max_wait_s: PositiveFloat = 60.0
    no_backend_wait_s: NonNegativeFloat = 5.0


@dataclass(frozen=True, kw_only=True)
class Rules:
    """All that a reload replaces in the scheduler."""

    routing: Named[RoutingPolicy]
    queue: Named[QueuePolicy]
    split_mode: Mode = "auto"
    pool_routing: Mapping[Stage, Named[RoutingPolicy]] = field(default_factory=dict)
    """For the parts of a split request, where that is not `routing`."""
    admission: Sequence[Named[AdmissionPolicy]] = ()
    classes: Sequence[RequestClass] = DEFAULT_CLASSES
    limits: QueueLimits = QueueLimits()
    prefix_index: PrefixIndexSettings = PrefixIndexSettings()


@dataclass(frozen=True)
class GuardedPolicies:
    """Reports a policy that raises or answers nonsense, and decides without it."""

    rules: Rules
    on_error: Callable[[str, Exception], None]

    def rank(self, request: Request) -> tuple[float, ...]:
        try:
            return tuple(map(float, self.rules.queue.policy.rank(request)))
        except Exception as error:
            self.on_error(self.rules.queue.name, error)
            return Fifo().rank(request)

    def turn(self, request: Request, service: float) -> tuple[float, ...]:
        try:
            return tuple(map(float, self.rules.queue.policy.turn(request, service)))
        except Exception as error:
            self.on_error(self.rules.queue.name, error)
            return ()

    def admit(
        self, request: Request, backends: tuple[BackendView, ...], context: Context
    ) -> tuple[BackendView, ...] | Refusal | Hold | str:
        """The backends that all agree on, a refusal, a hold, or which policy to wait for."""
        for named in self.rules.admission:
            try:
                verdict = named.policy.admit(request, backends, context)
                if isinstance(verdict, Refusal):
                    return verdict
                if isinstance(verdict, Hold):
                    return _named_hold(verdict, named.name, backends)
                allowed = set(verdict)
                if not allowed.issubset(backends):
                    raise ValueError("admit() returned something that is not one of its backends")
            except Exception as error:
                self.on_error(named.name, error)
                continue
            if not allowed:
                return named.name
            backends = tuple(backend for backend in backends if backend in allowed)
        return backends

    def choose(
        self, request: Request, backends: tuple[BackendView, ...], context: Context
    ) -> Choice | Hold:
        routing = self.rules.pool_routing.get(request.stage, self.rules.routing)
        name = routing.name
        try:
            answer = routing.policy.choose(request, backends, context)
            if isinstance(answer, Hold):
                return _named_hold(answer, name, backends)
            return _named(answer if isinstance(answer, Choice) else Choice(answer), name, backends)
        except Exception as error:
            self.on_error(name, error)
            fallback = PrefixLoad().choose(request, backends, context)
            return _named(fallback, f"{name} failed", backends)


def _named(choice: Choice, name: str, backends: tuple[BackendView, ...]) -> Choice:
    if choice.backend not in backends:
        raise ValueError("it chose something that is not one of its backends")
    return Choice(choice.backend, f"{name}: {choice.reason}" if choice.reason else name)


def _named_hold(hold: Hold, name: str, backends: tuple[BackendView, ...]) -> Hold:
    for_s, reason, otherwise = hold
    if not isinstance(otherwise, Refusal):
        otherwise = _named(otherwise, name, backends)
    return Hold(max(_MIN_HOLD_S, for_s), f"{name}: {reason}", otherwise)
