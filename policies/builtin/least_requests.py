"""The `least_requests` routing policy."""

from collections.abc import Sequence
from operator import attrgetter

from policies.api import (
    BackendView,
    Choice,
    Context,
    Request,
    RoutingPolicy,
)


class LeastRequests(RoutingPolicy):
    """The backend with the fewest requests."""

    def choose(self, request: Request, backends: Sequence[BackendView], context: Context) -> Choice:
        best = min(backends, key=attrgetter("load"))
        return Choice(best, f"fewest requests ({best.load})")
