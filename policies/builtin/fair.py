"""The `fair` queue policy."""

from policies.api import (
    Request,
)
from policies.builtin.priority import Priority


class Fair(Priority):
    """Higher priority first, then the tenant that has had the fewest tokens for its weight."""

    def turn(self, request: Request, service: float) -> tuple[float, ...]:
        return (-request.priority, service)
