"""A backend as the proxy reaches it: a whole endpoint, or one data-parallel rank behind it."""

from typing import TYPE_CHECKING

from backends.health import Health
from policies.scheduler.backend import Backend
from policies.scheduler.scheduler import Scheduler

if TYPE_CHECKING:
    from backends.endpoint import Endpoint


class Server:
    def __init__(self, endpoint: "Endpoint", scheduler: Scheduler) -> None:
        self.endpoint = endpoint
        self.address, self.pool = endpoint.address, endpoint.pool
        self.backend = Backend(endpoint.name)
        """The scheduler's state for it."""
        self.health = Health(self.backend, scheduler)

    @property
    def name(self) -> str:
        return self.backend.name

    @property
    def rank(self) -> int | None:
        return self.backend.rank

    @property
    def rank_headers(self) -> dict[str, str]:
        """The headers that send a request to this rank."""
        if self.backend.rank is None or (adapter := self.endpoint.adapter) is None:
            return {}
        return dict.fromkeys(adapter.rank_headers, str(self.backend.rank))
