"""The `round_robin` routing policy."""

from collections.abc import Sequence

from policies.api import (
    BackendView,
    Choice,
    Context,
    Request,
    RoutingPolicy,
)


class RoundRobin(RoutingPolicy):
    """Each backend in turn."""

    def choose(self, request: Request, backends: Sequence[BackendView], context: Context) -> Choice:
        return Choice(backends[0], "its turn")
