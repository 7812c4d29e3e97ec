"""The `backends` and `health` sections of the config."""

import re
from typing import Annotated

from msgspec import Meta

from backends.address import Address
from policies.api.backend import Role
from policies.api.settings import Name, NonNegativeFloat, PositiveFloat, PositiveInt, Settings

ANY_MODEL = "*"

TCP_ENDPOINT = re.compile(r"tcp://(\*|[\w.-]+|\[[0-9a-fA-F:.]+\]):(\d{1,5})", re.ASCII)
_ENDPOINT = re.compile(rf"ipc://[ -~]+|{TCP_ENDPOINT.pattern}", re.ASCII)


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

    def __post_init__(self) -> None:
        Address.parse(self.url)
        if self.api_key is not None and not self.api_key.strip():
            raise ValueError("api_key is empty")
        if self.api_key and not (self.api_key.isascii() and self.api_key.strip().isprintable()):
            raise ValueError("api_key holds a character that cannot go in a header")

    @property
    def address(self) -> Address:
        return Address.parse(self.url)

    @property
    def display_name(self) -> str:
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
