"""Applies admins' orders from any replica: drains, changes of the fleet and cache resets."""

from collections.abc import Callable, Iterable

from backends.fleet import Fleet
from backends.roster import Roster
from proxy.replicas.drains import Drains
from proxy.replicas.messages import CacheReset, Notice


class Orders:
    def __init__(self, fleet: Fleet, roster: Roster, configure_fleet: Callable[[], None]) -> None:
        self.drains = Drains(fleet.health_of)
        self.roster = roster
        self._fleet = fleet
        self._configure_fleet = configure_fleet

    def receive(self, notices: Iterable[Notice]) -> bool:
        """Applies another replica's notices, and returns whether the roster changed."""
        has_changed = False
        for notice in notices:
            if isinstance(notice, CacheReset):
                self._fleet.forget_cache(notice.backend)
            else:
                has_changed |= self.roster.receive(notice)
        if has_changed:
            self._configure_fleet()
        return has_changed
