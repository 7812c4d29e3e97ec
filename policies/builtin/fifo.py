"""The `fifo` queue policy."""

from policies.api import (
    QueuePolicy,
    Request,
)


class Fifo(QueuePolicy):
    """In order of arrival, whatever the class."""

    def rank(self, request: Request) -> tuple[float, ...]:
        return (request.arrived_at,)
