"""Delivers one encoded OTLP request, over HTTP or gRPC."""

import asyncio
import gzip
import io
from pathlib import Path
from typing import NamedTuple, Protocol
from urllib.parse import urlsplit

import aiohttp

from tracing.destination import Destination


class Failure(NamedTuple):
    why: str
    is_passing: bool


class Collector(Protocol):
    async def send(self, payload: bytes) -> Failure | None: ...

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

    async def send(self, payload: bytes) -> Failure | None:
        if self._destination.is_gzipped:
            payload = await asyncio.to_thread(gzip.compress, payload, 6)
        try:
            body = io.BytesIO(payload)  # written in parts, with the streams served in between
            async with self._session.post(self._destination.url, data=body) as reply:
                await reply.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            return Failure(type(error).__name__, is_passing=True)
        if reply.ok:
            return None
        return Failure(f"HTTP {reply.status}", is_passing=reply.status in (429, 502, 503, 504))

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

    async def send(self, payload: bytes) -> Failure | None:
        import grpc

        metadata = [(name.lower(), value) for name, value in self._destination.headers.items()]
        try:
            await self._export(payload, timeout=self._destination.timeout_s, metadata=metadata)
        except grpc.aio.AioRpcError as error:
            code = error.code().name
            return Failure(code, is_passing=code in ("UNAVAILABLE", "DEADLINE_EXCEEDED", "ABORTED"))
        return None

    async def close(self) -> None:
        await self._channel.close()
