"""The `backends` and `health` sections of the config."""

import re
from typing import Annotated

from msgspec import Meta
from yarl import URL

from backends.address import Address
from policies.api.backend import Role
from policies.api.settings import Name, NonNegativeFloat, PositiveFloat, PositiveInt, Settings

ANY_MODEL = "*"

TCP_ENDPOINT = re.compile(r"tcp://(\*|[\w.-]+|\[[0-9a-fA-F:.]+\]):(\d{1,5})", re.ASCII)
_ENDPOINT = re.compile(rf"ipc://[ -~]+|{TCP_ENDPOINT.pattern}", re.ASCII)
_HEADER_NAME = re.compile(r"[\w-]+", re.ASCII)
_OWN_HEADERS = (
    *("host", "connection", "upgrade", "expect", "accept-encoding"),
    *("content-length", "content-encoding", "transfer-encoding"),
)


class KvEventSource(Settings, frozen=True):
    """The publisher of one data-parallel rank."""

    endpoint: str
    replay_endpoint: str | None = None
    bind: bool = False
    """Whether the proxy listens. vLLM connects to an address that has no wildcard."""

    def __post_init__(self) -> None:
        for endpoint in (self.endpoint, self.replay_endpoint):
            if endpoint is not None and not _ENDPOINT.fullmatch(endpoint):
                raise ValueError("an endpoint must be tcp://HOST:PORT or ipc://PATH")


class BackendSettings(Settings, frozen=True):
    url: str
    name: Name | None = None
    role: Role = "both"
    api_key: str | None = None
    ca_file: str | None = None
    labels: dict[str, str] = {}
    models: Annotated[tuple[str, ...], Meta(min_length=1)] | None = None
    kv_events: bool | tuple[KvEventSource, ...] = False
    ranks: bool = True
    hosted: bool = False
    headers: dict[str, str] = {}
    cert_file: str | None = None
    key_file: str | None = None

    def __post_init__(self) -> None:
        address = Address.parse(self.url, may_have_query=True)
        if self.api_key is not None and not self.api_key.strip():
            raise ValueError("api_key is empty")
        if self.api_key and not (self.api_key.isascii() and self.api_key.strip().isprintable()):
            raise ValueError("api_key holds a character that cannot go in a header")
        for name, value in self.headers.items():
            if not _HEADER_NAME.fullmatch(name) or name.lower() in _OWN_HEADERS:
                raise ValueError(f"`{name}` is not the name of a header that can be set")
            if not (value.isascii() and value.strip().isprintable()):
                raise ValueError(f"the header {name} holds a character that cannot go in a header")
        if (self.key_file and not self.cert_file) or (self.cert_file and not address.is_tls):
            raise ValueError("a client certificate needs cert_file and an https url")
        if self.hosted and (not self.models or ANY_MODEL in self.models):
            raise ValueError("a hosted backend needs `models`, with each one named")
        if self.hosted and (self.role != "both" or self.kv_events):
            raise ValueError("a hosted backend can have no role and no kv_events")

    @property
    def address(self) -> Address:
        return Address.parse(self.url, may_have_query=True)

    @property
    def query_string(self) -> str:
        """The query of its URL, which goes with every call. It may be a secret."""
        return URL(self.url.strip()).raw_query_string if "?" in self.url else ""

    @property
    def tls(self) -> tuple[str | None, str | None, str | None, str | None]:
        """The arguments of `client_context`."""
        return self.ca_file, self.cert_file, self.key_file, None

    @property
    def shown_url(self) -> str:
        return self.url.partition("?")[0]

    @property
    def own_headers(self) -> dict[str, str]:
        """The headers that go with every call."""
        headers = {"authorization": f"Bearer {self.api_key.strip()}"} if self.api_key else {}
        return headers | {name.lower(): value.strip() for name, value in self.headers.items()}

    @property
    def credentials(self) -> tuple[object, ...]:
        """All that may let a caller in, and that a stranger must not get the use of."""
        return tuple(filter(None, (self.api_key, self.headers, self.query_string, self.cert_file)))

    @property
    def display_name(self) -> str:
        """Its name for operators, which says what to restart."""
        return self.name or self.address.label

    @property
    def public_name(self) -> str:
        """Its name for clients, which reveals no address."""
        return self.name or f"backend-{self.address.tag}"


class HealthSettings(Settings, frozen=True):
    probe_interval_s: PositiveFloat = 2.0
    probe_timeout_s: PositiveFloat = 5.0
    down_after_probes: PositiveInt = 3
    up_after_probes: PositiveInt = 1
    eject_after_faults: PositiveInt = 5
    eject_s: PositiveFloat = 10.0
    max_eject_s: PositiveFloat = 300.0
    frozen_after_s: PositiveFloat = 30.0
    ramp_s: NonNegativeFloat = 30.0
    metrics_interval_s: PositiveFloat = 1.0
    models_interval_s: PositiveFloat = 10.0
