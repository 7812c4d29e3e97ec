"""Where spans go and in what portions, from the config and the standard OTEL_* variables."""

import logging
import ssl
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from urllib.parse import urlsplit

from opentelemetry.util.re import parse_env_headers

from tracing.environment import otlp_name, read_choice, read_count, read_text
from tracing.settings import TracingSettings

log = logging.getLogger("tokenlane.tracing")

_SCHEMES = ("http://", "https://")
_NO_GRPC = "OTLP over gRPC needs Tokenlane's `grpc` extra installed"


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
            context.load_cert_chain(self.cert_file, self.key_file, password="")
        return context


def find_destination(settings: TracingSettings) -> Destination | None:
    """Works out where spans go, or returns None if they are not to be exported.

    Raises ValueError if the config's own values cannot work.

    Variables that cannot work only cause a warning.
    """
    is_disabled = read_text("OTEL_SDK_DISABLED").lower() == "true"
    is_disabled |= read_text("OTEL_TRACES_EXPORTER").lower() == "none"
    if is_disabled or not (settings.endpoint or read_text(otlp_name("ENDPOINT"))):
        return None
    if settings.endpoint and not settings.endpoint.startswith(_SCHEMES):
        raise ValueError("the OTLP endpoint must start with http:// or https://")
    if settings.protocol == "grpc" and find_spec("grpc") is None:
        raise ValueError(_NO_GRPC)
    destination = _read_destination(settings)
    if fault := _fault_of(destination):
        log.warning("no traces are exported, because of the OTEL_* variables: %s", fault)
        return None
    return destination


def _read_destination(settings: TracingSettings) -> Destination:
    protocol = settings.protocol or read_choice(otlp_name("PROTOCOL"), "http/protobuf", "grpc")
    headers = parse_env_headers(read_text(otlp_name("HEADERS")), liberal=True)
    delay_ms = settings.schedule_delay_ms or read_count("OTEL_BSP_SCHEDULE_DELAY")
    return Destination(
        url=_url(settings, protocol),
        is_grpc=protocol == "grpc",
        headers={**headers, **settings.headers},
        is_gzipped=read_choice(otlp_name("COMPRESSION"), "none", "gzip") == "gzip",
        timeout_s=(read_count(otlp_name("TIMEOUT")) or 10_000) / 1000,
        ca_file=read_text(otlp_name("CERTIFICATE")) or None,
        cert_file=read_text(otlp_name("CLIENT_CERTIFICATE")) or None,
        key_file=read_text(otlp_name("CLIENT_KEY")) or None,
        delay_s=(5000 if delay_ms is None else max(1, delay_ms)) / 1000,
        batch_spans=read_count("OTEL_BSP_MAX_EXPORT_BATCH_SIZE") or 512,
        batch_bytes=int(settings.max_export_mb * 2**20),
        queue_spans=read_count("OTEL_BSP_MAX_QUEUE_SIZE") or None,
        queue_bytes=int(settings.max_queue_mb * 2**20),
    )


def _url(settings: TracingSettings, protocol: str) -> str:
    url = settings.endpoint or read_text(name := otlp_name("ENDPOINT"))
    if protocol == "grpc":
        # The specification lets a gRPC endpoint be a bare host and port.
        is_insecure = read_choice(otlp_name("INSECURE"), "false", "true") == "true"
        return url if "://" in url else ("http://" if is_insecure else "https://") + url
    if not settings.endpoint and "_TRACES_" in name:
        return url
    return url.rstrip("/").removesuffix("/v1/traces") + "/v1/traces"


def _fault_of(destination: Destination) -> str | None:
    """Why the export cannot work, if that is so."""
    if not destination.url.startswith(_SCHEMES):
        return "the endpoint must start with http:// or https://"
    if destination.is_grpc and find_spec("grpc") is None:
        return _NO_GRPC
    try:
        if not urlsplit(destination.url).hostname:
            return "the endpoint has no host"
        if destination.url.startswith("https"):
            destination.tls_context()
            if destination.key_file:
                Path(destination.key_file).read_bytes()
    except ValueError:
        return "the endpoint is not a URL"
    except OSError as error:
        return f"a certificate or key is unusable ({error.strerror})"
    return None
