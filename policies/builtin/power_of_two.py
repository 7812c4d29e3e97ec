"""The `power_of_two` routing policy."""

from collections.abc import Sequence
from operator import attrgetter

from policies.api import (
    BackendView,
    Choice,
    Context,
    Request,
    RoutingPolicy,
)


class PowerOfTwo(RoutingPolicy):
    """The less loaded of two backends drawn at random."""

    def choose(self, request: Request, backends: Sequence[BackendView], context: Context) -> Choice:
        drawn = context.rng.sample(backends, min(2, len(backends)))
        loads = " and ".join(f"{backend.name} ({backend.load})" for backend in drawn)
        return Choice(min(drawn, key=attrgetter("load")), f"fewer requests of {loads}")
