"""Calls the policies in such a way that a faulty one costs no request."""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from types import MappingProxyType
from typing import cast

from policies.api import (
    AdmissionPolicy,
    BackendView,
    Choice,
    Context,
    Defer,
    Hold,
    Pending,
    QueuePolicy,
    Refusal,
    Request,
    RequestClass,
    Result,
)
from policies.api.classes import UNMATCHED
from policies.api.policy import Policy
from policies.scheduler.rules import Named, Rules
from policies.scheduler.waits import WAIT_FOR_CACHE_ROOM, Reason, Scope, Wait

MIN_HOLD_S = 0.005
_HEADER = re.compile(r"x-[a-z0-9-]+: [ -~]*")

Views = tuple[BackendView, ...]


class _ReadOnly:
    """Stands for a backend before a plugin, so that a slip there cannot corrupt its counts."""

    __slots__ = ("_backend",)

    def __init__(self, backend: BackendView) -> None:
        self._backend = backend

    def __getattr__(self, name: str) -> object:
        return getattr(self._backend, name)

    def __eq__(self, other: object) -> bool:
        return other == self._backend if isinstance(other, _ReadOnly) else other is self._backend

    def __hash__(self) -> int:
        return hash(self._backend)


def _shown_to(named: Named[Policy], backends: Sequence[BackendView]) -> Sequence[BackendView]:
    return cast(Views, tuple(map(_ReadOnly, backends))) if named.is_plugin else backends


class GuardedPolicies:
    """Reports a policy that raises or returns nonsense, and decides without it."""

    def __init__(self, rules: Rules, on_error: Callable[[str, Exception], None]) -> None:
        self.rules = rules
        self.on_error = on_error
        self.classes = MappingProxyType({each.name: each for each in rules.classes})
        self.takes_turns = rules.queue.defines("turn", QueuePolicy)
        self.arrival_hooks, self.dispatch_hooks, self.finish_hooks = (
            [named for named in rules.policies if named.defines(hook)]
            for hook in ("on_arrival", "on_dispatch", "on_finish")
        )
        self.has_flows = rules.queue.defines("flow_key", QueuePolicy)
        self.admission = [
            (named, named.defines("flow_key", AdmissionPolicy))
            for named in rules.admission
            if named.defines("admit", AdmissionPolicy)
        ]

    # Decisions.

    def classify(
        self, request: Request, backends: Sequence[BackendView], context: Context
    ) -> RequestClass:
        classifier, classes = self.rules.classifier, self.classes
        try:
            views = _shown_to(classifier, backends)
            found = classifier.policy.classify(request, classes, views, context)
            if found is not None and classes.get(found.name) is not found:
                raise ValueError("classify() returned something that is not one of its classes")
        except Exception as error:
            self.on_error(classifier.name, error)
            found = self.rules.stand_ins.classifier.classify(request, classes, backends, context)
        return found or UNMATCHED

    def flow(self, request: Request) -> int:
        """The request's flow by the queue policy."""
        return self._flow_of(self.rules.queue, request)

    def admission_flows(self, request: Request) -> tuple[int, ...]:
        """The request's flow by each admission policy that has them."""
        keyed = (named for named, has_flows in self.admission if has_flows)
        return tuple(self._flow_of(named, request) for named in keyed)

    def rank(self, request: Request) -> tuple[float, ...]:
        try:
            return _sortable(self.rules.queue.policy.rank(request))
        except Exception as error:
            self.on_error(self.rules.queue.name, error)
            return self.rules.stand_ins.queue.rank(request)

    def turn(self, request: Request, service: float) -> tuple[float, ...]:
        try:
            return _sortable(self.rules.queue.policy.turn(request, service))
        except Exception as error:
            self.on_error(self.rules.queue.name, error)
            return ()

    def admit(
        self, request: Request, backends: Views, context: Context
    ) -> list[BackendView] | Refusal | Wait:
        """The backends that all policies agree on, or what the request gets instead."""
        scope = Scope.GROUP
        for named, has_flows in self.admission:
            try:
                verdict = named.policy.admit(request, _shown_to(named, backends), context)
                if request.is_resumption and isinstance(verdict, Refusal | Hold):
                    continue
                if isinstance(verdict, Refusal):
                    return verdict
                if isinstance(verdict, Hold):
                    return _held(verdict, named.name, backends, context.now)
                allowed = set(verdict)
                if not allowed.issubset(backends):
                    raise ValueError("admit() returned something that is not one of its backends")
            except Exception as error:
                self.on_error(named.name, error)
                continue
            if len(allowed) == len(backends):
                continue
            # What a later policy says of the backends that are left holds only for like requests.
            if not has_flows:
                scope = Scope.REQUEST
            elif scope is Scope.GROUP and self._flow_of(named, request):
                scope = Scope.FLOW
            if not allowed:
                return Wait(Reason.LIMIT, named.name, scope=scope)
            backends = tuple(backend for backend in backends if backend in allowed)
        return list(backends)

    def choose(self, request: Request, backends: Views, context: Context) -> Choice | Wait:
        routing = self.rules.pool_routing.get(request.stage, self.rules.routing)
        name = routing.name
        try:
            answer = routing.policy.choose(request, _shown_to(routing, backends), context)
            if isinstance(answer, Hold) and request.is_resumption:
                if isinstance(answer.otherwise, Refusal):
                    return self._stand_in(request, backends, context, name)
                answer = answer.otherwise
            if isinstance(answer, Hold):
                return _held(answer, name, backends, context.now)
            if isinstance(answer, Defer):
                if context.now >= request.may_defer_until:
                    raise ValueError("it deferred a request past its may_defer_until")
                return WAIT_FOR_CACHE_ROOM._replace(detail=str(answer.reason))
            return _named(answer if isinstance(answer, Choice) else Choice(answer), name, backends)
        except Exception as error:
            self.on_error(name, error)
            return self._stand_in(request, backends, context, f"{name} failed")

    def _stand_in(self, request: Request, backends: Views, context: Context, name: str) -> Choice:
        choice = self.rules.stand_ins.routing.choose(request, backends, context)
        assert isinstance(choice, Choice)
        return _named(choice, name, backends)

    # Hooks.

    def on_arrival(
        self, named: Named[Policy], request: Request, context: Context
    ) -> Refusal | Pending | None:
        headers_before = dict(request.reply_headers)
        try:
            verdict = named.policy.on_arrival(request, context)
            if not isinstance(verdict, Refusal | Pending | None):
                raise TypeError("on_arrival() must return a Refusal, a Pending or None")
            if not all(_HEADER.fullmatch(f"{k}: {v}") for k, v in request.reply_headers.items()):
                raise ValueError("a reply header needs a lower-case x- name and a printable value")
        except Exception as error:
            request.reply_headers.clear()
            request.reply_headers.update(headers_before)
            self.on_error(named.name, error)
            return None
        return verdict

    def on_dispatch(self, request: Request, backend: BackendView, context: Context) -> None:
        for named in self.dispatch_hooks:
            try:
                named.policy.on_dispatch(request, _shown_to(named, [backend])[0], context)
            except Exception as error:
                self.on_error(named.name, error)

    def on_finish(self, request: Request, result: Result, context: Context) -> None:
        for named in self.finish_hooks:
            try:
                named.policy.on_finish(request, result, context)
            except Exception as error:
                self.on_error(named.name, error)

    def _flow_of(self, named: Named[QueuePolicy | AdmissionPolicy], request: Request) -> int:
        """A hash of the flow key, since a client's value may be large. It is 0 for None."""
        try:
            key = named.policy.flow_key(request)
            return 0 if key is None else hash((key,))
        except Exception as error:
            self.on_error(named.name, error)
            return 0


def _sortable(numbers: Iterable[float]) -> tuple[float, ...]:
    floats = tuple(map(float, numbers))
    if any(map(math.isnan, floats)):
        raise ValueError("NaN has no place in an order")
    return floats


def _named(choice: Choice, name: str, backends: Views) -> Choice:
    if choice.backend not in backends:
        raise ValueError("it chose something that is not one of its backends")
    backend = backends[backends.index(choice.backend)]
    return Choice(backend, f"{name}: {choice.reason}" if choice.reason else name)


def _held(hold: Hold, name: str, backends: Views, now: float) -> Wait:
    for_s, reason, otherwise = hold
    if not isinstance(otherwise, Refusal):
        otherwise = _named(otherwise, name, backends)
    until = now + max(MIN_HOLD_S, for_s)
    return Wait(Reason.HOLD, name, str(reason), Scope.REQUEST, until, otherwise)
