"""Where spans go and in what portions, from the config and the standard OTEL_* variables."""

import os
import ssl
from dataclasses import dataclass
from importlib.util import find_spec

from opentelemetry.util.re import parse_env_headers

from tracing.settings import TracingSettings


@dataclass(frozen=True, kw_only=True)
class Destination:
    url: str
    is_grpc: bool
    headers: dict[str, str]
    is_gzipped: bool
    timeout_s: float
    ca_file: str | None
    cert_file: str | None
    key_file: str | None

    delay_s: float
    batch_spans: int
    batch_bytes: int
    queue_spans: int | None
    queue_bytes: int

    def tls_context(self) -> ssl.SSLContext:
        context = ssl.create_default_context(cafile=self.ca_file)
        if self.cert_file:
            context.load_cert_chain(self.cert_file, self.key_file)
        return context


def find_destination(settings: TracingSettings) -> Destination | None:
    """None if nothing is to be exported. Raises ValueError if the export cannot work."""
    protocol = settings.protocol or _otlp("PROTOCOL") or "http/protobuf"
    url = _url(settings, protocol)
    is_disabled = os.getenv("OTEL_SDK_DISABLED", "").lower() == "true"
    if url is None or is_disabled or os.getenv("OTEL_TRACES_EXPORTER") == "none":
        return None
    if protocol not in ("http/protobuf", "grpc"):
        raise ValueError(f"the OTLP protocol must be http/protobuf or grpc, not {protocol}")
    if protocol == "grpc" and find_spec("grpc") is None:
        raise ValueError("OTLP over gRPC needs Tokenlane's `grpc` extra installed")
    if not url.startswith(("http://", "https://")):
        raise ValueError("the OTLP endpoint must start with http:// or https://")
    destination = Destination(
        url=url,
        is_grpc=protocol == "grpc",
        headers={**parse_env_headers(_otlp("HEADERS") or "", liberal=True), **settings.headers},
        is_gzipped=_otlp("COMPRESSION") == "gzip",
        timeout_s=(
            _count("OTEL_EXPORTER_OTLP_TRACES_TIMEOUT")
            or _count("OTEL_EXPORTER_OTLP_TIMEOUT")
            or 10_000
        )
        / 1000,
        ca_file=_otlp("CERTIFICATE"),
        cert_file=_otlp("CLIENT_CERTIFICATE"),
        key_file=_otlp("CLIENT_KEY"),
        delay_s=(settings.schedule_delay_ms or _count("OTEL_BSP_SCHEDULE_DELAY") or 5000) / 1000,
        batch_spans=_count("OTEL_BSP_MAX_EXPORT_BATCH_SIZE") or 512,
        batch_bytes=int(settings.max_export_mb * 2**20),
        queue_spans=_count("OTEL_BSP_MAX_QUEUE_SIZE"),
        queue_bytes=int(settings.max_queue_mb * 2**20),
    )
    if url.startswith("https"):
        try:
            destination.tls_context()
        except OSError as error:
            raise ValueError(f"an OTLP certificate or key is unusable: {error.strerror}") from None
    return destination


def _url(settings: TracingSettings, protocol: str) -> str | None:
    if not settings.endpoint and (exact := os.getenv("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")):
        return exact
    base = settings.endpoint or os.getenv("OTEL_EXPORTER_OTLP_ENDPOINT")
    if not base or protocol == "grpc":
        return base or None
    return base.rstrip("/").removesuffix("/v1/traces") + "/v1/traces"


def _otlp(name: str) -> str | None:
    return os.getenv(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or os.getenv(f"OTEL_EXPORTER_OTLP_{name}")


def _count(name: str) -> int | None:
    value = os.getenv(name, "").strip()
    if value and not value.isdecimal():
        raise ValueError(f"{name} must be a whole number, not {value!r}")
    return max(1, int(value)) if value else None
