"""The shape of the config file."""

from typing import Annotated, Any

from msgspec import Meta

from backends.settings import BackendSettings, HealthSettings
from policies.classes import DEFAULT_CLASSES, RequestClass
from policies.prefix_index import PrefixIndexSettings
from policies.settings import PositiveFloat, Settings
from tracing.settings import RecordSettings, TracingSettings

_ExtraRoute = Annotated[
    str,
    Meta(
        pattern=r"\A(GET|POST|PUT|DELETE) (/[A-Za-z0-9_][A-Za-z0-9_.:-]*)+\Z",
        description="a method and a path, such as POST /v1/audio/transcriptions",
    ),
]


class Listen(Settings, frozen=True):
    host: Annotated[str, Meta(min_length=1)] = "127.0.0.1"
    port: Annotated[int, Meta(ge=0, le=65535)] = 8080


class Timeouts(Settings, frozen=True):
    connect_s: PositiveFloat = 5.0
    first_byte_s: PositiveFloat = 300.0
    idle_s: PositiveFloat = 120.0
    whole_reply_s: PositiveFloat = 3600.0
    client_stall_s: PositiveFloat = 120.0
    drain_s: PositiveFloat = 600.0


class Limits(Settings, frozen=True):
    max_body_mb: PositiveFloat = 128.0
    max_retries: Annotated[int, Meta(ge=0, le=2)] = 2


class Admin(Settings, frozen=True):
    key: Annotated[str, Meta(pattern=r"\S", description="a key that is not empty")] | None = None
    jaeger_url: Annotated[str, Meta(pattern=r"\Ahttps?://", description="an http or https URL")] = (
        "http://127.0.0.1:16686"
    )


class Config(Settings, frozen=True):
    listen: Listen = Listen()
    backends: tuple[BackendSettings, ...] = ()
    classes: tuple[RequestClass, ...] = DEFAULT_CLASSES
    # The keys of these three depend on the policy that each names.
    admission: tuple[dict[str, Any], ...] = ()
    queue: dict[str, Any] = {}
    routing: dict[str, Any] = {}
    timeouts: Timeouts = Timeouts()
    limits: Limits = Limits()
    health: HealthSettings = HealthSettings()
    prefix_index: PrefixIndexSettings = PrefixIndexSettings()
    tracing: TracingSettings = TracingSettings()
    records: RecordSettings = RecordSettings()
    admin: Admin = Admin()
    extra_routes: tuple[_ExtraRoute, ...] = ()
    allow_anonymous: bool = False
