"""The `tracing` and `records` sections of the config."""

from typing import Annotated, Literal

from msgspec import Meta, Struct


class TracingSettings(Struct, frozen=True, forbid_unknown_fields=True):
    """The `tracing` section. What it leaves out comes from the OTEL_* variables."""

    endpoint: str | None = None
    protocol: Literal["http/protobuf", "grpc"] | None = None
    headers: dict[str, str] = {}
    service_name: str | None = None
    sample_ratio: Annotated[float, Meta(ge=0, le=1)] | None = None
    schedule_delay_ms: Annotated[int, Meta(ge=1)] | None = None
    max_export_mb: Annotated[float, Meta(gt=0)] = 3.0
    max_queue_mb: Annotated[float, Meta(gt=0)] = 128.0
    stall_ms: Annotated[float, Meta(gt=0)] = 100.0
    token_events: bool = False
    ask_for_usage: bool | None = None
    """If it is not set, only the engines that are known to take the option are asked."""


class RecordSettings(Struct, frozen=True, forbid_unknown_fields=True):
    path: str | None = None
    max_file_mb: Annotated[float, Meta(gt=0)] = 256.0
    max_files: Annotated[int, Meta(ge=2, le=1000)] = 8
