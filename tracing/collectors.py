"""Delivers one encoded OTLP request, over HTTP or gRPC."""

import asyncio
import contextlib
import gzip
import io
from pathlib import Path
from typing import Any, NamedTuple, Protocol
from urllib.parse import urlsplit

import aiohttp
from google.protobuf.any_pb2 import Any as AnyMessage
from google.protobuf.duration_pb2 import Duration
from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import (
    ExportTracePartialSuccess,
    ExportTraceServiceResponse,
)

from tracing.destination import Destination
from tracing.retry_after import retry_after_s

# The OTLP specification names these. It adds RESOURCE_EXHAUSTED if that comes with a delay.
_RETRYABLE_STATUSES = (429, 502, 503, 504)
_RETRYABLE_CODES = frozenset(
    {"CANCELLED", "DEADLINE_EXCEEDED", "ABORTED", "OUT_OF_RANGE", "UNAVAILABLE", "DATA_LOSS"}
)
_MAX_REPLY_BYTES = 65_536
# The numbers of `details` in google.rpc.Status, and of `retry_delay` in google.rpc.RetryInfo.
_DETAILS_FIELD, _RETRY_DELAY_FIELD = 3, 1


class Failure(NamedTuple):
    why: str
    is_retryable: bool
    retry_after_s: float | None = None


class Collector(Protocol):
    async def send(self, payload: bytes) -> Failure | ExportTracePartialSuccess:
        """The failure, or else what the collector rejected, which is usually nothing."""

    async def close(self) -> None: ...


def open_collector(destination: Destination) -> Collector:
    return _GrpcCollector(destination) if destination.is_grpc else _HttpCollector(destination)


class _HttpCollector:
    def __init__(self, destination: Destination) -> None:
        self._destination = destination
        headers = {**destination.headers, "content-type": "application/x-protobuf"}
        if destination.is_gzipped:
            headers["content-encoding"] = "gzip"
        tls = destination.url.startswith("https") and destination.tls_context()
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(ssl=tls or True),
            headers=headers,
            timeout=aiohttp.ClientTimeout(total=destination.timeout_s),
        )

    async def send(self, payload: bytes) -> Failure | ExportTracePartialSuccess:
        if self._destination.is_gzipped:
            payload = await asyncio.to_thread(gzip.compress, payload, 6)
        try:
            body = io.BytesIO(payload)  # written in parts, with the streams served in between
            async with self._session.post(self._destination.url, data=body) as reply:
                content = await _read_start(reply.content)
        except (aiohttp.ClientError, TimeoutError) as error:
            return Failure(type(error).__name__, is_retryable=True)
        if 200 <= reply.status < 300:
            return _rejected_in(content)
        delay_s = retry_after_s(reply.headers.get("retry-after", ""))
        return Failure(f"HTTP {reply.status}", reply.status in _RETRYABLE_STATUSES, delay_s)

    async def close(self) -> None:
        await self._session.close()


class _GrpcCollector:
    def __init__(self, destination: Destination) -> None:
        import grpc  # an optional extra

        self._destination = destination
        url = urlsplit(destination.url)
        compression = grpc.Compression.Gzip if destination.is_gzipped else None
        if url.scheme == "https":
            files = destination.ca_file, destination.key_file, destination.cert_file
            pems = [Path(name).read_bytes() if name else None for name in files]
            credentials = grpc.ssl_channel_credentials(*pems)
            self._channel = grpc.aio.secure_channel(
                url.netloc, credentials, compression=compression
            )
        else:
            self._channel = grpc.aio.insecure_channel(url.netloc, compression=compression)
        self._export: grpc.aio.UnaryUnaryMultiCallable[bytes, bytes]
        self._export = self._channel.unary_unary(
            "/opentelemetry.proto.collector.trace.v1.TraceService/Export"
        )

    async def send(self, payload: bytes) -> Failure | ExportTracePartialSuccess:
        import grpc

        metadata = [(name.lower(), value) for name, value in self._destination.headers.items()]
        try:
            reply = await self._export(
                payload, timeout=self._destination.timeout_s, metadata=metadata
            )
        except grpc.aio.AioRpcError as error:
            trailers: dict[str, Any] = dict(iter(error.trailing_metadata() or ()))
            code = error.code().name
            delay_s = _retry_delay_s(trailers.get("grpc-status-details-bin", b""))
            is_throttled = code == "RESOURCE_EXHAUSTED" and delay_s is not None
            return Failure(code, code in _RETRYABLE_CODES or is_throttled, delay_s)
        return _rejected_in(reply)

    async def close(self) -> None:
        await self._channel.close()


async def _read_start(content: aiohttp.StreamReader) -> bytes:
    try:
        return await content.readexactly(_MAX_REPLY_BYTES)
    except asyncio.IncompleteReadError as whole:
        return whole.partial


def _rejected_in(reply: bytes) -> ExportTracePartialSuccess:
    try:
        return ExportTraceServiceResponse.FromString(reply).partial_success
    except DecodeError:
        return ExportTracePartialSuccess()


def _retry_delay_s(status: bytes) -> float | None:
    """The delay of the RetryInfo in a google.rpc.Status, whose classes are in another package."""
    with contextlib.suppress(DecodeError, TypeError):
        for detail in map(AnyMessage.FromString, _fields_in(status, _DETAILS_FIELD)):
            if detail.TypeName() == "google.rpc.RetryInfo":
                delay = b"".join(_fields_in(detail.value, _RETRY_DELAY_FIELD))
                return Duration.FromString(delay).ToNanoseconds() / 1e9
    return None


def _fields_in(message: bytes, number: int) -> list[bytes]:
    fields: Any = UnknownFieldSet(Empty.FromString(message))
    return [field.data for field in fields if field.field_number == number]
