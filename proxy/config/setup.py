"""Makes a checked, ready-to-apply set-up from a config file and the command line's flags."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar

import msgspec
from msgspec.structs import replace

from backends.discovery.settings import DiscoverySettings, PodSource
from backends.settings import BackendSettings
from backends.tls import client_context
from policies.api.classes import UNMATCHED
from policies.api.policy import AdmissionPolicy, Classifier, QueuePolicy, RoutingPolicy
from policies.api.request import Stage, Tenant
from policies.builtin import Fifo, FirstMatch, PrefixLoad
from policies.scheduler.rules import QueueLimits, Rules, StandIns
from proxy.config.certificate import tls_context
from proxy.config.checks import check
from proxy.config.plugins import PolicyLoader
from proxy.config.reader import ConfigError, convert, parse_yaml
from proxy.config.recorded import without_secrets
from proxy.config.schema import Config, Listen
from proxy.config.tenants import Tenants
from proxy.protocol.routes import RouteTable
from tracing.destination import Destination, find_destination
from tracing.settings import RecordSettings

_Backend = TypeVar("_Backend", bound=BackendSettings)


STAND_INS = StandIns(FirstMatch(), Fifo(), PrefixLoad())


class Setup(NamedTuple):
    """A checked config, and the objects that were built from it."""

    config: Config
    rules: Rules
    routes: RouteTable
    tenants: Tenants
    span_destination: Destination | None

    @property
    def summary(self) -> str:
        rules, sources = self.rules, [each.display_name for each in self.config.discovery.sources]
        discovered = f" and those of {', '.join(sources)}" if sources else ""
        return (
            f"backends: {len(self.config.backends)}{discovered}; "
            f"classes: {', '.join(each.name for each in rules.classes) or 'none'}; "
            f"admission: {', '.join(each.name for each in rules.admission) or 'open'}; "
            f"queue: {rules.queue.name}; routing: {rules.routing.name}"
        )

    @property
    def described(self) -> dict[str, Any]:
        """The set-up for a record file's header. Plugins' options may be secret, so it has none."""
        rules = self.rules
        return {
            "classes": msgspec.to_builtins(rules.classes),
            "admission": [each.name for each in rules.admission],
            "queue": rules.queue.name,
            "routing": rules.routing.name,
            "disaggregation": rules.split_mode,
            "sessions_max_wait_s": rules.sessions.max_wait_s,
            "config": without_secrets(msgspec.to_builtins(self.config)),
        }


@dataclass(frozen=True)
class Source:
    """The config file and the command line's flags. Flags win over the file."""

    path: Path | None = None
    backend_urls: tuple[str, ...] = ()
    host: str | None = None
    port: int | None = None
    records: Path | None = None
    log_format: Literal["text", "json"] | None = None
    num_workers: int = 1
    worker_number: int | None = None

    @property
    def folder(self) -> Path:
        return self.path.parent if self.path else Path()

    def read(self) -> bytes:
        try:
            return self.path.read_bytes() if self.path else b"{}"
        except OSError as error:
            raise ConfigError("", f"cannot be read: {error.strerror}") from None

    def read_tree(self) -> dict[str, Any]:
        """The file's YAML, with its variables filled in."""
        return parse_yaml(self.read(), self.folder)

    def load(
        self, content: bytes, *, needs_backends: bool = True, bound: Listen | None = None
    ) -> Setup:
        """Checks the content of a config file, and builds its set-up.

        `bound` is where a running proxy listens, whatever the file now says.
        """
        tree = parse_yaml(content, self.folder)
        return self.load_tree(tree, needs_backends=needs_backends, bound=bound)

    def load_tree(
        self, tree: dict[str, Any], *, needs_backends: bool = True, bound: Listen | None = None
    ) -> Setup:
        """Does the same for a config that is already parsed, and fills in no variables."""
        folder = self.folder
        if self.backend_urls:
            tree = tree | {"backends": [{"url": url} for url in self.backend_urls]}
        config = convert(tree, Config)
        host, port = self.host or config.listen.host, config.listen.port
        config = replace(
            config,
            listen=_with_tls(
                replace(config.listen, host=host, port=port if self.port is None else self.port),
                folder,
            ),
            log=replace(config.log, format=self.log_format or config.log.format),
            backends=_with_tls_files(config.backends, "backends", folder),
            discovery=_with_discovery_files(config.discovery, folder),
            records=self._record_settings(config.records, folder),
        )
        # Workers may all be added by API, but a file that was cut short must not empty the fleet.
        awaits_workers = config.admin.open_workers or (config.admin.key and "backends" in tree)
        if needs_backends and not (config.backends or config.discovery.sources or awaits_workers):
            raise ConfigError(
                "backends", "there are none; list them here, set `discovery` or pass --backend URL"
            )
        try:
            destination = find_destination(config.tracing)
        except ValueError as error:
            raise ConfigError("tracing", str(error)) from None
        routes = RouteTable(config.extra_routes)
        setup = Setup(
            config,
            _build_rules(config, folder),
            routes,
            Tenants(config),
            destination,
        )
        check(config, setup.rules, routes, (bound or config.listen).host, self.num_workers)
        return setup

    def _record_settings(self, settings: RecordSettings, folder: Path) -> RecordSettings:
        if not (path := self.records or (settings.path and folder / settings.path)):
            return settings
        if not os.access(path.parent, os.W_OK) or (path.exists() and not path.is_file()):
            raise ConfigError("records.path", f"{path} must be a file in a folder that is writable")
        if self.worker_number is not None:
            path = path.with_stem(f"{path.stem}.{self.worker_number}")
        return replace(settings, path=str(path))


def _with_tls(listen: Listen, folder: Path) -> Listen:
    cert, key = (
        name and str(folder / name) for name in (listen.tls_cert_file, listen.tls_key_file)
    )
    listen = replace(listen, tls_cert_file=cert, tls_key_file=key)
    try:
        tls_context(listen)
    except OSError as error:
        raise ConfigError(
            "listen", f"the TLS certificate or key is unusable: {error.strerror}"
        ) from None
    return listen


def _with_discovery_files(discovery: DiscoverySettings, folder: Path) -> DiscoverySettings:
    pods = _with_tls_files(discovery.kubernetes, "discovery.kubernetes", folder)
    return DiscoverySettings(
        _with_tls_files(discovery.dns, "discovery.dns", folder),
        tuple(_with_kubeconfig(*pair, folder) for pair in enumerate(pods)),
    )


def _with_kubeconfig(index: int, source: PodSource, folder: Path) -> PodSource:
    if source.kubeconfig is None:
        return source
    path = folder / source.kubeconfig
    if not (path.is_file() and os.access(path, os.R_OK)):
        raise ConfigError(f"discovery.kubernetes[{index}].kubeconfig", f"{path} cannot be read")
    return replace(source, kubeconfig=str(path))


def _with_tls_files(
    backends: tuple[_Backend, ...], place: str, folder: Path
) -> tuple[_Backend, ...]:
    return tuple(_with_files(each, f"{place}[{i}]", folder) for i, each in enumerate(backends))


def _with_files(backend: _Backend, place: str, folder: Path) -> _Backend:
    given = {key: getattr(backend, key) for key in ("ca_file", "cert_file", "key_file")}
    paths = {key: str(folder / name) for key, name in given.items() if name}
    if not paths:
        return backend
    backend = replace(backend, **paths)
    for key, files in ("ca_file", (backend.ca_file, None, None)), ("cert_file", backend.tls[:3]):
        try:
            if key in paths:
                client_context(*files)
        except OSError as error:
            named = paths[key] if key == "ca_file" else " or ".join(filter(None, files[1:]))
            raise ConfigError(f"{place}.{key}", f"{named}: {error.strerror}") from None
    return backend


def _top_priority(config: Config) -> int | None:
    """The highest priority that a request can have, or None if all have the same."""
    tenants = [Tenant(each.name, each.priority) for each in config.tenants] or [Tenant()]
    priorities = {
        request_class.priority + tenant.priority
        for request_class in config.classes or [UNMATCHED]
        for tenant in tenants
        if not request_class.tenants or not config.tenants or tenant.name in request_class.tenants
    }
    return max(priorities) if len(priorities) > 1 else None


def _build_rules(config: Config, folder: Path) -> Rules:
    loader = PolicyLoader(folder)
    limit_keys = QueueLimits.__struct_fields__
    limits = {key: value for key, value in config.queue.items() if key in limit_keys}
    pools: dict[Stage, dict[str, Any] | None] = {
        "prefill": config.disaggregation.prefill_routing,
        "decode": config.disaggregation.decode_routing,
    }
    queue_limits = convert(limits, QueueLimits, "queue")
    return Rules(
        classes=config.classes,
        classifier=loader.build(Classifier, config.classifier, "classifier"),
        admission=[
            loader.build(AdmissionPolicy, section, f"admission[{index}]")
            for index, section in enumerate(config.admission)
        ],
        queue=loader.build(QueuePolicy, config.queue, "queue", limit_keys),
        routing=loader.build(RoutingPolicy, config.routing, "routing"),
        split_mode=config.disaggregation.mode,
        pool_routing={
            stage: loader.build(RoutingPolicy, section, f"disaggregation.{stage}_routing")
            for stage, section in pools.items()
            if section is not None
        },
        limits=queue_limits,
        sessions=replace(
            config.sessions, max_wait_s=queue_limits.long_wait_s(config.sessions.max_wait_s)
        ),
        start_s=config.autoscaling.start_s,
        stand_ins=STAND_INS,
        aliases={alias.name: alias for alias in config.models},
        local_tenants=frozenset(each.name for each in config.tenants if not each.hosted),
        top_priority=_top_priority(config),
        prefix_index=config.prefix_index,
    )
