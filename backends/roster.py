"""The backends that have been added or removed by API, beside those that the config gives."""

import time
from collections.abc import Sequence
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from backends.address import Address
from backends.discovery.sources import distinct
from backends.settings import BackendSettings

# A replica that was cut off for longer than this could bring a removed backend back.
_REMOVAL_KEPT_S = 24 * 3600.0


class WorkerOrder(Struct, tag="WorkerOrder", frozen=True):
    """The latest admin order for one URL. The later of two wins, whichever replica took it."""

    settings: BackendSettings
    action: Literal["add", "remove", "hide"]
    """`hide` removes a backend that the config gives, for as long as the config does."""
    unix_s: float
    sealed_key: bytes = b""
    """The backend's `api_key`, encrypted, while the order is outside this process."""


class Roster:
    """The latest order for each URL, which is applied on top of the configured backends."""

    def __init__(self) -> None:
        self._orders: dict[Address, WorkerOrder] = {}
        self._configured: set[Address] = set()

    @property
    def orders(self) -> list[WorkerOrder]:
        return list(self._orders.values())

    def applied_to(self, configured: Sequence[BackendSettings]) -> list[BackendSettings]:
        """The fleet, given the backends that the config lists or discovers."""
        by_address = {each.address: each for each in configured}
        left, self._configured = self._configured - by_address.keys(), set(by_address)
        added = []
        for address, order in sorted(self._orders.items()):
            if order.action == "add":
                added.append(order.settings)
            elif order.action == "hide" and address in left:
                self._orders[address] = replace(order, action="remove")
            elif order.action == "hide":
                by_address.pop(address, None)
            elif time.time() - order.unix_s > _REMOVAL_KEPT_S:
                del self._orders[address]
        return distinct([*by_address.values(), *added])

    def add(self, settings: BackendSettings) -> WorkerOrder:
        return self._order(settings, "add")

    def remove(self, address: Address) -> WorkerOrder:
        action: Literal["hide", "remove"] = "hide" if address in self._configured else "remove"
        return self._order(BackendSettings(address.root), action)

    def receive(self, order: WorkerOrder) -> bool:
        """Applies an order unless a later one is known, and returns whether it was applied."""
        last = self._orders.get(address := order.settings.address)
        if is_latest := last is None or order.unix_s > last.unix_s:
            self._orders[address] = order
        return is_latest

    def _order(
        self, settings: BackendSettings, action: Literal["add", "remove", "hide"]
    ) -> WorkerOrder:
        """Records an order, stamped later than any known one even if the clocks disagree."""
        last = self._orders.get(settings.address)
        order = WorkerOrder(settings, action, max(time.time(), last.unix_s + 0.001 if last else 0))
        self.receive(order)
        return order
