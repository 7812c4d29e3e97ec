"""The queue policies."""

from policies.api import (
    QueuePolicy,
    Request,
    RequestClass,
)

_DEFAULTS = RequestClass("with the default targets")


class Fifo(QueuePolicy):
    """In order of arrival, whatever the class."""

    def rank(self, request: Request) -> tuple[float, ...]:
        return (request.arrived_at,)


class Priority(QueuePolicy):
    """Higher priority first, then in order of arrival."""

    def rank(self, request: Request) -> tuple[float, ...]:
        return (-request.priority, request.arrived_at)


class Deadline(QueuePolicy):
    """Higher priority first, then the request whose first token is due soonest."""

    def rank(self, request: Request) -> tuple[float, ...]:
        targets = request.targets
        allowed_ms = (
            targets.ttft_ms or targets.total_ms or _DEFAULTS.targets(request.prompt_tokens).ttft_ms
        )
        return (-request.priority, request.arrived_at + (allowed_ms or 0) / 1000)


class Fair(Priority):
    """Higher priority first, then the tenant that has had the fewest tokens for its weight."""

    def turn(self, request: Request, service: float) -> tuple[float, ...]:
        return (-request.priority, service)
