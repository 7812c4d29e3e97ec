"""The hosts that one query has found. After a failure, the last result is kept."""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple


class Host(NamedTuple):
    ip: str
    name: str = ""
    labels: Mapping[str, str] = {}


class FoundHosts:
    def __init__(self, on_change: Callable[[], None]) -> None:
        self.hosts: list[Host] | None = None
        """The hosts in a stable order, or None until the first result."""
        self.error: str | None = None
        self._on_change = on_change

    @property
    def is_pending(self) -> bool:
        return self.hosts is None and self.error is None

    def set_hosts(self, hosts: Iterable[Host]) -> None:
        in_order = sorted(hosts, key=lambda host: (host.name, host.ip))
        if in_order != self.hosts:
            self.hosts = in_order
            self._on_change()

    def set_error(self, error: str | None) -> None:
        if error != self.error:
            self.error = error
            self._on_change()


def of_one_family(ips: Iterable[str], prefer_ipv6: bool) -> list[str]:
    """The addresses of the preferred family if there are any, so no server counts twice."""
    distinct = list(dict.fromkeys(ips))
    return [ip for ip in distinct if (":" in ip) == prefer_ipv6] or distinct
