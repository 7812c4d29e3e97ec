"""Whether a request that failed gets another try, and where."""

from dataclasses import dataclass

from backends.server import Server
from policies.api.request import Request
from proxy.config.schema import Limits
from proxy.lifecycle import errors
from proxy.lifecycle.errors import RequestError, Retry
from proxy.relay.client import Client
from proxy.server.service import Service
from tracing.timeline import Outcome


@dataclass(slots=True)
class Retries:
    service: Service
    limits: Limits
    client: Client
    owner: Server | None
    request: Request | None = None
    """As the last backend got it, which tells a split request's stage."""
    server: Server | None = None
    tried: frozenset[Server] = frozenset()
    num_whole_tries: int = 0

    def note_leg(self, server: Server, request: Request) -> None:
        self.server, self.request = server, request
        if request.stage == "whole":
            self.tried |= {server}
            self.num_whole_tries += 1

    def claim(self, error: RequestError | None) -> frozenset[Server] | None:
        """As `avoid_after`, and takes the retry from the budget."""
        avoid = self.avoid_after(error)
        if avoid is not None and self.request and self.request.stage == "whole":
            self.service.budgets.retries_owed += 1
        return avoid

    def avoid_after(self, error: RequestError | None) -> frozenset[Server] | None:
        """The backends that a retry must keep off, or None if there is to be no retry."""
        if error is None or self.client.has_begun or not (self.request and self.server):
            return None
        candidates = self.service.scheduler.candidates
        if self.request.stage != "whole":
            # Whatever went wrong, the request has not yet been tried as the client sent it.
            if error.outcome in (Outcome.CLIENT_LEFT, Outcome.CLIENT_STALLED):
                return None
            avoid = frozenset([] if is_from_handover(error, self.request) else [self.server])
            return avoid if candidates(self.request, avoid, self.owner) else frozenset()
        if (
            error.retry is Retry.NEVER
            or not self.service.budgets.has_retry(self.limits)
            or self.num_whole_tries > self.limits.max_retries
        ):
            return None
        if candidates(self.request, self.tried, self.owner):
            return self.tried
        # With every backend down, it waits like a newcomer in case this is a rollout.
        may_wait = error is errors.UNREACHABLE and not any(each.is_up for each in self.tried)
        return frozenset() if may_wait or error.retry is Retry.ANYWHERE else None


def is_from_handover(error: RequestError, request: Request) -> bool:
    """A decoder that answers with an error is alive, and most likely could not pull the blocks."""
    return request.stage == "decode" and error.is_reply
