"""Makes a checked, ready-to-apply set-up from a config file and the command line's flags."""

import ipaddress
import os
import ssl
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar

import msgspec
from msgspec.structs import replace

from backends.discovery.settings import DiscoverySettings, PodSource
from backends.settings import BackendSettings
from policies.admission import Concurrency
from policies.base import AdmissionPolicy, QueuePolicy, RoutingPolicy
from policies.builtin import DEFAULT_QUEUE, DEFAULT_ROUTING
from policies.classes import UNMATCHED
from policies.rate_limit import RateLimit
from policies.request import Stage
from policies.rules import QueueLimits, Rules
from proxy.config import Config, Listen
from proxy.config_reader import ConfigError, convert, parse_yaml, unknown
from proxy.listener import tls_context
from proxy.plugins import PolicyLoader
from proxy.routes import RouteTable
from proxy.tenants import Tenants
from tracing.destination import Destination, find_destination
from tracing.settings import RecordSettings

_Backend = TypeVar("_Backend", bound=BackendSettings)


class Setup(NamedTuple):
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
        """For a record file's header. Policies' options are left out, as they may be secret."""
        rules = self.rules
        return {
            "classes": msgspec.to_builtins(rules.classes),
            "admission": [each.name for each in rules.admission],
            "queue": rules.queue.name,
            "routing": rules.routing.name,
            "disaggregation": rules.split_mode,
        }


@dataclass(frozen=True)
class Source:
    """Where the settings come from. Flags win over the file."""

    path: Path | None = None
    backend_urls: tuple[str, ...] = ()
    host: str | None = None
    port: int | None = None
    records: Path | None = None
    log_format: Literal["text", "json"] | None = None
    num_workers: int = 1
    worker_number: int | None = None

    def read(self) -> bytes:
        try:
            return self.path.read_bytes() if self.path else b"{}"
        except OSError as error:
            raise ConfigError("", f"cannot be read: {error.strerror}") from None

    def load(
        self, content: bytes, *, needs_backends: bool = True, bound: Listen | None = None
    ) -> Setup:
        """`bound` is where a running proxy listens, whatever the file now says."""
        tree, folder = parse_yaml(content), self.path.parent if self.path else Path()
        if self.backend_urls:
            tree["backends"] = [{"url": url} for url in self.backend_urls]
        config = convert(tree, Config)
        host, port = self.host or config.listen.host, config.listen.port
        config = replace(
            config,
            listen=_with_tls(
                replace(config.listen, host=host, port=port if self.port is None else self.port),
                folder,
            ),
            log=replace(config.log, format=self.log_format or config.log.format),
            backends=_with_ca_files(config.backends, "backends", folder),
            discovery=_with_files(config.discovery, folder),
            records=self._record_settings(config.records, folder),
        )
        if needs_backends and not (config.backends or config.discovery.sources):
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
            Tenants(config.tenants, config.auth),
            destination,
        )
        _check_backends(config, (bound or config.listen).host)
        _check_redis(config, self.num_workers)
        _check_classes(setup)
        _check_tenants(setup)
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


def _with_files(discovery: DiscoverySettings, folder: Path) -> DiscoverySettings:
    pods = _with_ca_files(discovery.kubernetes, "discovery.kubernetes", folder)
    return DiscoverySettings(
        _with_ca_files(discovery.dns, "discovery.dns", folder),
        tuple(_with_kubeconfig(*pair, folder) for pair in enumerate(pods)),
    )


def _with_kubeconfig(index: int, source: PodSource, folder: Path) -> PodSource:
    if source.kubeconfig is None:
        return source
    path = folder / source.kubeconfig
    if not (path.is_file() and os.access(path, os.R_OK)):
        raise ConfigError(f"discovery.kubernetes[{index}].kubeconfig", f"{path} cannot be read")
    return replace(source, kubeconfig=str(path))


def _with_ca_files(
    backends: tuple[_Backend, ...], place: str, folder: Path
) -> tuple[_Backend, ...]:
    return tuple(_with_ca_file(each, f"{place}[{i}]", folder) for i, each in enumerate(backends))


def _with_ca_file(backend: _Backend, place: str, folder: Path) -> _Backend:
    if backend.ca_file is None:
        return backend
    path = folder / backend.ca_file
    try:
        ssl.create_default_context(cafile=path)
    except OSError as error:
        raise ConfigError(f"{place}.ca_file", f"{path}: {error.strerror}") from None
    return replace(backend, ca_file=str(path))


def _build_rules(config: Config, folder: Path) -> Rules:
    loader = PolicyLoader(folder)
    limit_keys = QueueLimits.__struct_fields__
    limits = {key: value for key, value in config.queue.items() if key in limit_keys}
    pools: dict[Stage, dict[str, Any] | None] = {
        "prefill": config.disaggregation.prefill_routing,
        "decode": config.disaggregation.decode_routing,
    }
    return Rules(
        classes=config.classes,
        admission=[
            loader.build(AdmissionPolicy, section, f"admission[{index}]")
            for index, section in enumerate(config.admission)
        ],
        queue=loader.build(QueuePolicy, config.queue, "queue", DEFAULT_QUEUE, limit_keys),
        routing=loader.build(RoutingPolicy, config.routing, "routing", DEFAULT_ROUTING),
        split_mode=config.disaggregation.mode,
        pool_routing={
            stage: loader.build(
                RoutingPolicy, section, f"disaggregation.{stage}_routing", DEFAULT_ROUTING
            )
            for stage, section in pools.items()
            if section is not None
        },
        limits=convert(limits, QueueLimits, "queue"),
        prefix_index=config.prefix_index,
    )


def _check_backends(config: Config, host: str) -> None:
    _check_unique("backends", "url", [backend.address.root for backend in config.backends])
    _check_unique("backends", "name", [backend.display_name for backend in config.backends])
    sources = config.discovery.sources
    _check_unique("discovery", "name", [source.display_name for source in sources])
    has_keys = any(backend.api_key for backend in (*config.backends, *sources))
    is_open = not any(tenant.keys for tenant in config.tenants)
    if has_keys and is_open and not config.allow_anonymous and not is_loopback(host):
        raise ConfigError(
            "allow_anonymous",
            f"anyone who reaches {host} would use the backends' api_key; "
            "set this to true if that is meant, or give the clients keys under `tenants`",
        )


def _check_redis(config: Config, num_workers: int) -> None:
    if config.redis is None:
        if num_workers > 1:
            raise ConfigError("redis", "--workers needs it, as workers share their state there")
        return
    from proxy.replicas.connection import check_url  # redis-py takes a while to import

    try:
        check_url(config.redis)
    except ValueError as error:
        raise ConfigError("redis.url", str(error)) from None


def _check_classes(setup: Setup) -> None:
    config = setup.config
    names = [request_class.name for request_class in config.classes]
    _check_unique("classes", "name", names)
    for index, request_class in enumerate(config.classes):
        for route in set(request_class.routes) - setup.routes.paths:
            raise unknown("route", route, setup.routes.paths, f"classes[{index}].routes")
        if not _may_have_backend(config, request_class.backend_labels):
            raise ConfigError(f"classes[{index}].backend_labels", "no backend has these labels")
    for index, named in enumerate(setup.rules.admission):
        if isinstance(named.policy, Concurrency):
            for name in named.policy.per_class.keys() - {*names, UNMATCHED.name}:
                raise unknown("class", name, names, f"admission[{index}].per_class")


def _may_have_backend(config: Config, labels: dict[str, str]) -> bool:
    """With none at all, they are still to come by a flag."""
    fixed, pods = (*config.backends, *config.discovery.dns), config.discovery.kubernetes
    return (
        not (fixed or pods)
        or any(labels.items() <= each.labels.items() for each in fixed)
        or any(source.may_find(labels) for source in pods)
    )


def _check_tenants(setup: Setup) -> None:
    config = setup.config
    _check_unique("tenants", "name", names := [tenant.name for tenant in config.tenants])
    keys = {config.admin.key.strip()} if config.admin.key else set()
    for index, tenant in enumerate(config.tenants):
        own = {key.strip() for key in tenant.keys}
        if not (own or config.auth.trust_gateway):
            raise ConfigError(f"tenants[{index}]", "needs `keys`, unless auth.trust_gateway is set")
        if own & keys:
            raise ConfigError(
                f"tenants[{index}].keys", "one is also another tenant's, or the admin's"
            )
        keys |= own
    limits = [each.policy for each in setup.rules.admission if isinstance(each.policy, RateLimit)]
    if len(limits) > 1:
        raise ConfigError("admission", "rate_limit is given twice; put all rates in one")
    if limits and not config.auth.trust_gateway:
        for name in limits[0].per_tenant.keys() - names:
            raise unknown("tenant", name, names or ["(none)"], "admission: rate_limit.per_tenant")


def _check_unique(place: str, key: str, values: list[str]) -> None:
    for value, times in Counter(values).items():
        if times > 1:
            raise ConfigError(place, f"the {key} {value} is given {times} times")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
