"""The `priority` queue policy."""

from policies.api import (
    QueuePolicy,
    Request,
)


class Priority(QueuePolicy):
    """Higher priority first, then in order of arrival."""

    def rank(self, request: Request) -> tuple[float, ...]:
        return (-request.priority, request.arrived_at)
