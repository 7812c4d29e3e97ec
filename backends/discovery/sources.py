"""Runs the sources of the current config, and turns what they find into backends."""

import asyncio
import importlib
import logging
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple, get_args

from msgspec import Struct
from msgspec.structs import replace

from backends.address import Address
from backends.discovery.dns import follow_name
from backends.discovery.found_hosts import FoundHosts, Host
from backends.discovery.settings import DiscoverySettings, DnsQuery, DnsSource, PodQuery, PodSource
from backends.settings import BackendSettings
from policies.api.backend import Role
from tracing.tasks import supervise

log = logging.getLogger("tokenlane.discovery")

# A rollout's changes come in bursts, and each new fleet costs a pass over the whole queue.
_DEBOUNCE_S = 0.05


class Discovered(BackendSettings, frozen=True, kw_only=True):
    """A discovered backend. It keeps its parsed address, as all are remade at each change."""

    found_at: Address
    tls_name: str
    """The name that its certificate must have, since its URL has only an IP address."""
    shown_as: str | None = None
    """Its name for operators, if `name` has only a hash of its address."""

    def __post_init__(self) -> None:
        """Skips the checks, which its source has passed already."""

    @property
    def address(self) -> Address:
        return self.found_at

    @property
    def display_name(self) -> str:
        return self.shown_as or self.public_name

    @property
    def tls(self) -> tuple[str | None, str | None, str | None, str | None]:
        return self.ca_file, self.cert_file, self.key_file, self.tls_name


class SourceStatus(Struct, frozen=True):
    name: str
    backends: int
    error: str | None


class _Search(NamedTuple):
    findings: FoundHosts
    task: asyncio.Task[None]


class Discovery:
    """Keeps the list of backends current, with one background search for each distinct query."""

    def __init__(self, on_change: Callable[[], None]) -> None:
        """`on_change` is called when a source finds a change, but not from `configure`."""
        self.backends: list[BackendSettings] = []
        """The listed backends, followed by the discovered ones."""
        self.status: list[SourceStatus] = []
        self.empty_sources: list[BackendSettings] = []
        self._on_change = on_change
        self._listed: Sequence[BackendSettings] = ()
        self._sources: Sequence[DnsSource | PodSource] = ()
        self._searches: dict[DnsQuery | PodQuery, _Search] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._found: dict[DnsQuery | PodQuery, list[Discovered]] = {}
        self._retained: list[Discovered] = []
        """The backends of removed sources, which serve until the new sources have answered."""
        self._update: asyncio.TimerHandle | None = None

    def configure(self, listed: Sequence[BackendSettings], settings: DiscoverySettings) -> None:
        """Applies a config. A source whose query is unchanged keeps its running search."""
        self._listed, self._sources = listed, settings.sources
        ended, self._searches = self._searches, {}
        for query in dict.fromkeys(source.query for source in self._sources):
            self._searches[query] = ended.pop(query) if query in ended else self._start(query)
        for query, search in ended.items():
            search.task.cancel()
            self._retained += self._found[query]
        # A credential that has left the config is no longer covered by the config's checks.
        kept = [(), *(source.credentials for source in self._sources)]
        self._retained = [backend for backend in self._retained if backend.credentials in kept]
        self._rebuild()

    async def close(self) -> None:
        for each in (*self._tasks, self._update):
            if each:
                each.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _start(self, query: DnsQuery | PodQuery) -> _Search:
        findings = FoundHosts(self._update_soon)
        task = supervise("discovery", partial(_follow, query, findings))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return _Search(findings, task)

    def _update_soon(self) -> None:
        self._update = self._update or asyncio.get_running_loop().call_later(
            _DEBOUNCE_S, self._update_now
        )

    def _update_now(self) -> None:
        self._update, before = None, (self.backends, self.empty_sources)
        self._rebuild()
        if (self.backends, self.empty_sources) != before:
            self._on_change()

    def _rebuild(self) -> None:
        logged = {each.name: each.error for each in self.status}
        self.status, self.empty_sources = [], []
        self._found = {query: [] for query in self._searches}
        for source in self._sources:
            findings = self._searches[source.query].findings
            backends, host_error = _backends_of(source, findings.hosts or ())
            self._found[source.query] += backends
            if not backends:
                self.empty_sources.append(source)
            name, error = source.display_name, findings.error or host_error
            self.status.append(SourceStatus(name, len(backends), error))
            if error and error != logged.get(name):
                log.warning("discovery of %s keeps %d backends: %s", name, len(backends), error)
            elif logged.get(name) and not error:
                log.info("discovery of %s works again", name)
        if not any(search.findings.is_pending for search in self._searches.values()):
            self._retained = []
        found = [backend for backends in self._found.values() for backend in backends]
        self.backends = distinct([*self._listed, *found, *self._retained])


async def _follow(query: DnsQuery | PodQuery, findings: FoundHosts) -> None:
    if isinstance(query, DnsQuery):
        await follow_name(query, findings)
    else:
        # Imported only when it is used, and off the loop, which may be relaying streams.
        pods = await asyncio.to_thread(importlib.import_module, "backends.discovery.pods")
        await pods.follow_pods(query, findings)


def _backends_of(
    source: DnsSource | PodSource, hosts: Iterable[Host]
) -> tuple[list[Discovered], str | None]:
    """The backends for a source's hosts, and an error message if a host is left out."""
    shared = {key: getattr(source, key) for key in BackendSettings.__struct_fields__}
    address, backends, host_error = source.address, [], None
    for host in hosts:
        role = host.labels.get(source.role_label) if isinstance(source, PodSource) else None
        if role and role not in get_args(Role):
            host_error = (
                f"{host.name} is left out, as its role `{role}` is not both, prefill or decode"
            )
            continue
        found_at = address._replace(host=host.ip)
        prefix = source.name or (None if host.name else "backend")
        own: dict[str, Any] = {
            "url": "?".join(filter(None, [found_at.root, source.query_string])),
            "name": "-".join(filter(None, [prefix, host.name or found_at.tag])),
            "shown_as": None
            if host.name
            else "-".join(filter(None, [source.name, found_at.label])),
            "role": role or source.role,
            "labels": {**host.labels, **source.labels},
        }
        backends.append(Discovered(**shared | own, found_at=found_at, tls_name=address.host))
    return backends, host_error


def distinct(backends: Iterable[BackendSettings]) -> list[BackendSettings]:
    """Drops repeated addresses and renames repeated names, in the same way on every replica."""
    by_address: dict[Address, BackendSettings] = {}
    names: set[str] = set()
    for backend in backends:
        if (address := backend.address) in by_address:
            continue
        if backend.display_name in names:
            backend = replace(backend, name=f"{backend.public_name}-{address.tag}")
        names.add(backend.display_name)
        by_address[address] = backend
    return list(by_address.values())
