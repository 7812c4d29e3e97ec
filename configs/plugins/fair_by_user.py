"""A queue policy that shares the fleet evenly among end users.

queue: {policy: ./plugins/fair_by_user.py:FairByUser}
"""

from tokenlane import QueuePolicy, Request


class FairByUser(QueuePolicy):
    """Serves first the `user` who has had the fewest tokens."""

    body_fields = ("user",)

    def flow_key(self, request: Request) -> str:
        return str(request.fields.get("user"))

    def turn(self, request: Request, service: float) -> tuple[float, ...]:
        return (-request.priority, service)

    def rank(self, request: Request) -> tuple[float, ...]:
        return (request.arrived_at,)
