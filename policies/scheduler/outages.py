"""Decides how requests wait when no backend can serve them, and how they leave that wait."""

from collections.abc import Iterable

from policies.api import Request
from policies.scheduler.backend import Backend

# After an outage, the others are given this long to come back before one backend gets it all.
_BACKLOG_S = 5.0
# A backlog as small as this does one backend no harm.
_MIN_BACKLOG_SHARE = 8


class Outages:
    def __init__(self) -> None:
        self.max_wait_s = 0.0
        self.next_give_up_at = 0.0
        """When the next of the requests that have no backend stops waiting for one."""
        self._expects_backend_until = 0.0

    def note_loss(self, now: float) -> None:
        self._expects_backend_until = now + self.max_wait_s

    def give_up_at(self, request: Request) -> float:
        """When the request stops waiting. Its own arrival counts, as it may start a scale-up."""
        return max(request.arrived_at + self.max_wait_s, self._expects_backend_until)

    def note_wait(self, request: Request, now: float) -> None:
        give_up_at = self.give_up_at(request)
        if not now < self.next_give_up_at < give_up_at:
            self.next_give_up_at = give_up_at


def sharing_backlog(
    able: list[Backend], fleet: Iterable[Backend], model: str | None, num_waiting: int, now: float
) -> list[Backend]:
    """Of the backends that are back, those that do not yet have their part of what has piled up.

    That part grows with time, in case the other backends stay away.
    """
    num_down = sum(not (each.is_up or each.is_draining) for each in fleet if each.serves(model))
    progress = (now - min(each.slow_start[0] for each in able)) / _BACKLOG_S
    if not num_down or not 0 <= progress < 1:
        return able
    num_requests = num_waiting + sum(each.num_in_flight for each in able)
    share = (1 - progress) / (len(able) + num_down) + progress / len(able)
    most = max(_MIN_BACKLOG_SHARE, share * num_requests)
    return [each for each in able if each.num_in_flight < most]
