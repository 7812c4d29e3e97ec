"""The sections and keys of the config file."""

from typing import Annotated, Any, Literal

from msgspec import Meta

from backends.discovery.settings import DiscoverySettings
from backends.settings import BackendSettings, HealthSettings
from policies.api.classes import DEFAULT_CLASSES, RequestClass
from policies.api.settings import Name, NonNegativeFloat, PositiveFloat, PositiveInt, Settings
from policies.kv_cache.approximate import PrefixIndexSettings
from policies.kv_cache.sessions import SessionSettings
from policies.scheduler.rules import Alias, SplitMode
from tracing.settings import RecordSettings, TracingSettings

_VERSION = 2
"""The version in every key and channel. Replicas of different versions do not see each other."""

_HostAndPort = Annotated[
    str, Meta(pattern=r"\A\S+:[0-9]{1,5}\Z", description="a host and a port, as in sentinel:26379")
]
_ExtraRoute = Annotated[
    str,
    Meta(
        pattern=r"\A(GET|POST|PUT|DELETE) (/[A-Za-z0-9_][A-Za-z0-9_.:-]*)+\Z",
        description="a method and a path, such as POST /v1/audio/transcriptions",
    ),
]
_Key = Annotated[
    str, Meta(pattern=r"\A\s*[!-~]+\s*\Z", description="a key of ASCII, without spaces")
]
_TraceUrl = Annotated[
    str, Meta(pattern=r"\Ahttps?://.*\{trace_id\}", description="an http(s) URL with {trace_id}")
]
_Origin = Annotated[
    str,
    Meta(
        pattern=r"\A(\*|[a-z-]+://[\w.:\[\]-]+)\Z",
        description="* or an origin with no path, such as https://app.example.com",
    ),
]


class SentinelSettings(Settings, frozen=True):
    addresses: Annotated[tuple[_HostAndPort, ...], Meta(min_length=1)]
    password: str | None = None


class RedisSettings(Settings, frozen=True):
    url: str
    password: str | None = None
    sentinel: SentinelSettings | None = None
    namespace: Name = "default"
    timeout_s: PositiveFloat = 1.0
    lease_s: PositiveFloat = 5.0
    fallback_share: Annotated[float, Meta(gt=0, le=1)] | None = None

    def __post_init__(self) -> None:
        if self.timeout_s > self.lease_s / 3:
            raise ValueError("lease_s must be at least three times timeout_s")

    @property
    def heartbeat_s(self) -> float:
        return 0.2 * self.lease_s

    @property
    def expiry_s(self) -> float:
        """The silence after which a replica counts as dead.

        It is less than `lease_s`, since the others notice only at their next heartbeat.
        """
        return 0.7 * self.lease_s

    def key(self, *parts: str, version: int = _VERSION) -> str:
        return ":".join(["tokenlane", f"v{version}", self.namespace, *parts])


class Listen(Settings, frozen=True):
    host: Annotated[str, Meta(min_length=1)] = "127.0.0.1"
    port: Annotated[int, Meta(ge=0, le=65535)] = 8080
    tls_cert_file: str | None = None
    tls_key_file: str | None = None
    handover_socket: Annotated[str, Meta(pattern=r"\A/", description="an absolute path")] | None = (
        None
    )

    def __post_init__(self) -> None:
        if self.tls_key_file and not self.tls_cert_file:
            raise ValueError("tls_key_file needs tls_cert_file")


class Timeouts(Settings, frozen=True):
    connect_s: PositiveFloat = 5.0
    first_byte_s: PositiveFloat = 300.0
    idle_s: PositiveFloat = 120.0
    whole_reply_s: PositiveFloat = 3600.0
    client_stall_s: PositiveFloat = 120.0
    request_head_s: PositiveFloat = 30.0
    request_body_s: PositiveFloat = 300.0
    heartbeat_s: PositiveFloat = 50.0
    drain_delay_s: NonNegativeFloat = 0.0
    drain_s: PositiveFloat = 600.0


class Limits(Settings, frozen=True):
    max_body_mb: PositiveFloat = 128.0
    max_retries: Annotated[int, Meta(ge=0, le=2)] = 2
    retry_share: Annotated[float, Meta(ge=0, le=2)] = 0.2
    retry_burst: PositiveInt = 500
    max_buffered_mb: PositiveFloat = 4096.0


class Resume(Settings, frozen=True):
    enabled: bool = False
    max_resumptions: PositiveInt = 2


class TenantSettings(Settings, frozen=True):
    name: Name
    keys: tuple[_Key, ...] = ()
    priority: int = 0
    weight: Annotated[float, Meta(ge=0.001, le=1e6)] = 1.0
    models: Annotated[tuple[str, ...], Meta(min_length=1)] | None = None
    hosted: bool = True


class Auth(Settings, frozen=True):
    gateway_keys: tuple[_Key, ...] = ()
    trust_gateway: bool = False
    cache_salt_per_tenant: bool | None = None
    """None salts tenants' requests on the engines that are known to take a salt."""
    secret: _Key | None = None

    @property
    def has_gateway(self) -> bool:
        return self.trust_gateway or bool(self.gateway_keys)


class LogSettings(Settings, frozen=True):
    format: Literal["text", "json"] = "text"
    level: Literal["debug", "info", "warning", "error"] = "info"
    requests: Literal["none", "failed", "all"] = "failed"


class AdminSettings(Settings, frozen=True):
    key: _Key | None = None
    open_workers: bool = False
    trace_url: _TraceUrl = "http://127.0.0.1:16686/trace/{trace_id}"


class Disaggregation(Settings, frozen=True):
    mode: SplitMode = "auto"
    prefill_routing: dict[str, Any] | None = None
    decode_routing: dict[str, Any] | None = None


class Autoscaling(Settings, frozen=True):
    start_s: Annotated[float, Meta(ge=0, le=86_400)] = 180.0


class Config(Settings, frozen=True):
    listen: Listen = Listen()
    backends: tuple[BackendSettings, ...] = ()
    discovery: DiscoverySettings = DiscoverySettings()
    models: tuple[Alias, ...] = ()
    classes: tuple[RequestClass, ...] = DEFAULT_CLASSES
    # The keys of these four depend on the policy that each names.
    classifier: dict[str, Any] = {}
    admission: tuple[dict[str, Any], ...] = ()
    queue: dict[str, Any] = {}
    routing: dict[str, Any] = {}
    disaggregation: Disaggregation = Disaggregation()
    autoscaling: Autoscaling = Autoscaling()
    timeouts: Timeouts = Timeouts()
    limits: Limits = Limits()
    resume: Resume = Resume()
    health: HealthSettings = HealthSettings()
    prefix_index: PrefixIndexSettings = PrefixIndexSettings()
    sessions: SessionSettings = SessionSettings()
    redis: RedisSettings | None = None
    tracing: TracingSettings = TracingSettings()
    records: RecordSettings = RecordSettings()
    admin: AdminSettings = AdminSettings()
    extra_routes: tuple[_ExtraRoute, ...] = ()
    tenants: tuple[TenantSettings, ...] = ()
    auth: Auth = Auth()
    cors_origins: tuple[_Origin, ...] = ()
    log: LogSettings = LogSettings()
    allow_anonymous: bool = False

    @property
    def has_tenants(self) -> bool:
        return bool(self.tenants) or self.auth.has_gateway

    @property
    def client_keys(self) -> set[str]:
        """The keys of tenants and gateways. If there are any, every request needs one."""
        return {*self.auth.gateway_keys, *(key for each in self.tenants for key in each.keys)}

    @property
    def keeps_credentials(self) -> bool:
        """Whether clients' credentials are the proxy's own, so that no backend may get them."""
        return bool(self.tenants or self.auth.gateway_keys)

    @property
    def secrets(self) -> tuple[str, ...]:
        """The secrets that every replica has and no client does, the most lasting first."""
        return tuple(filter(None, (self.auth.secret, self.admin.key)))
