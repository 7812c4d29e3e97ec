"""Unit-tests a policy in a few lines, on the proxy's own scheduler and a clock that stands still.

proxy = Harness(MyPolicy(limit=1), backends=["a", "b"])
first, second = proxy.send(tenant="team"), proxy.send(tenant="team")
assert first.backend == "a" and second.is_waiting
first.finish()
assert second.backend == "b"
"""

from collections.abc import Iterable, Mapping, Sequence
from itertools import count
from random import Random
from typing import Any, TypeVar

from multidict import CIMultiDict

from policies.api import (
    AdmissionPolicy,
    Classifier,
    QueuePolicy,
    Request,
    RequestClass,
    RoutingPolicy,
    Tenant,
)
from policies.api.classes import DEFAULT_CLASSES
from policies.api.policy import Policy
from policies.api.prompt import Prompt, hash_blocks
from policies.builtin import Deadline, FirstMatch, SloRouting
from policies.scheduler.backend import Backend
from policies.scheduler.rules import Named, Rules
from proxy.config.schema import Config
from proxy.config.setup import STAND_INS
from proxy.lifecycle.attempts import Shared
from proxy.lifecycle.lifecycle import Call, Lifecycle, Step
from proxy.protocol import errors
from proxy.protocol.errors import RequestError
from proxy.protocol.routes import CHAT
from tokenlane.lab.virtual_proxy import VirtualProxy
from tracing.timeline import Timeline

__all__ = ["Harness", "SentRequest"]

P = TypeVar("P", bound=Policy)

_BYTES_PER_TOKEN = 4


class SentRequest:
    """A request that was sent to a `Harness`. Once it has a backend, it runs until it is ended."""

    def __init__(self, shared: Shared, request: Request) -> None:
        self.backend: str | None = None
        """The name of the backend that it was last sent to."""
        self.reason: str | None = None
        """The routing policy's reason for that backend."""
        self.error: str | None = None
        """The code of the refusal or the failure that ended it."""
        self.reply_headers = request.reply_headers
        self._clock = shared.scheduler.clock
        self._timeline = Timeline(
            request_id=request.id,
            method="POST",
            route=request.route,
            operation=CHAT.operation,
            arrived_at=request.arrived_at,
            arrived_unix_ns=0,
            streamed=True,
        )
        self._lifecycle = Lifecycle(shared, self._timeline, lambda: self._advance(None))
        self._take(self._lifecycle.begin(request))

    @property
    def class_name(self) -> str | None:
        return self._timeline.class_name

    @property
    def is_waiting(self) -> bool:
        return not (self._step is None or isinstance(self._step, Call))

    def first_token(self) -> None:
        self._check_running()
        self._timeline.answer.note_token(0, self._clock())
        self._lifecycle.has_replied = True
        self._lifecycle.note_first_token()

    def finish(self, output_tokens: int = 1) -> None:
        """Ends it with success, and with usage that gives its prompt and `output_tokens`."""
        self.first_token()
        answer = self._timeline.answer
        answer.prompt_tokens = self._timeline.estimated_prompt_tokens
        answer.output_tokens = output_tokens
        self._advance(None)

    def fail(self, status: int = 500) -> None:
        """Makes its backend answer with an error, after which it may be tried on another."""
        self._check_running()
        self._advance(errors.from_backend_status(status))

    def cancel(self) -> None:
        """Ends it as if its client had left."""
        if self._step:
            self._end(errors.CLIENT_LEFT)

    def _check_running(self) -> None:
        if not isinstance(self._step, Call):
            raise RuntimeError(f"the request {'is waiting' if self._step else 'has ended'}")

    def _advance(self, result: RequestError | None) -> None:
        self._take(self._lifecycle.advance(result))

    def _take(self, step: Step | None) -> None:
        self._step = step
        if isinstance(step, Call):
            self.backend, self.reason = step.record.backend, step.record.reason
        elif step is None:
            self._end(self._lifecycle.error)

    def _end(self, error: RequestError | None) -> None:
        self._step, self.error = None, error.code if error else None
        self._lifecycle.end(error, None if error else 200)


class Harness:
    """A proxy with the given policies, and the default one of each other kind.

    `backends` are names, or a mapping from names to labels. An exception in a policy is raised.
    """

    def __init__(
        self,
        *policies: Policy,
        backends: Iterable[str] | Mapping[str, Mapping[str, str]] = ("a", "b"),
        classes: Sequence[RequestClass] = DEFAULT_CLASSES,
        seed: int = 0,
    ) -> None:
        labels = backends if isinstance(backends, Mapping) else {}
        self._backends = [Backend(name, labels.get(name)) for name in backends]
        self._classes = classes
        self._serials = count()
        self._proxy = VirtualProxy(rules := self._rules(policies), Config(), seed, _raise)
        self._proxy.configure(rules, self._backends)

    def send(
        self,
        *,
        prompt_tokens: int = 100,
        prompt: str | None = None,
        model: str | None = None,
        max_tokens: int | None = None,
        tenant: Tenant | str | None = None,
        headers: Mapping[str, str] | None = None,
        body: Mapping[str, Any] | None = None,
    ) -> SentRequest:
        """Sends a chat. Without `prompt`, it shares no prefix with others. `body` adds fields."""
        serial, body = next(self._serials), body or {}
        key = (
            prompt.encode()
            if prompt
            else Random(serial).randbytes(_BYTES_PER_TOKEN * prompt_tokens)
        )
        request = Request(
            id=str(serial),
            route=CHAT.path,
            arrived_at=self._proxy.clock.now,
            prompt=Prompt(
                len(key), key_bytes=len(key), blocks=hash_blocks((model or "").encode(), key)
            ),
            model=model,
            streamed=True,
            max_tokens=max_tokens,
            headers=CIMultiDict(headers or {}),
            fields={k: body[k] for k in self._proxy.scheduler.rules.body_fields if k in body},
            tenant=tenant if isinstance(tenant, Tenant) else Tenant(tenant),
        )
        return SentRequest(self._proxy.shared, request)

    def advance(self, seconds: float) -> None:
        """Moves the clock on, and so ends the holds and time limits that fall due."""
        self._proxy.clock.run_until(self._proxy.clock.now + seconds)

    def reload(self, *policies: Policy) -> None:
        """Swaps the policies, as saving the config would."""
        self._proxy.configure(self._rules(policies), self._backends)

    def _rules(self, policies: Sequence[Policy]) -> Rules:
        def named(kind: type[P], *default: P) -> list[Named[P]]:
            given = [each for each in policies if isinstance(each, kind)]
            return [Named(type(each).__name__, each) for each in given or default]

        return Rules(
            classifier=named(Classifier, FirstMatch())[0],
            admission=named(AdmissionPolicy),
            queue=named(QueuePolicy, Deadline())[0],
            routing=named(RoutingPolicy, SloRouting())[0],
            stand_ins=STAND_INS,
            classes=self._classes,
        )


def _raise(name: str, error: Exception) -> None:
    raise error
