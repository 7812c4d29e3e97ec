"""The decode side of a KV transfer, which pulls a prompt's blocks from an engine that it trusts."""

import asyncio
import contextlib
import logging
from collections.abc import Iterable
from typing import Annotated

import aiohttp
import msgspec
from msgspec import Meta, Struct

from backends.address import Address
from backends.chat_apis.fields import InvalidRequestError, Json, convert
from backends.engine.api.leases import FORMAT_HEADER, PROMPT_HEADER, ROUTE
from backends.engine.engine import Engine
from backends.engine.sequence import Sequence
from backends.engine.transfer import prompt_digest
from tracing.tasks import Background

log = logging.getLogger("tokenlane.engine")

# Running sequences wait while a slice is written to the cache.
_SLICE_BYTES = 16 << 20
_CALL_TIMEOUT = aiohttp.ClientTimeout(total=30)


class Offer(Struct, frozen=True):
    """The `kv_transfer_params` with which a prefill engine offers its blocks."""

    remote_host: str
    remote_port: int
    remote_request_id: Annotated[str, Meta(pattern=r"\A[\w-]{1,256}\Z")]
    remote_prefill_cached_tokens: Annotated[int, Meta(ge=0)] | None = None


class _Offered(Struct):
    kv_transfer_params: Offer


def offer_in(fields: Json) -> Offer | None:
    params = fields.get("kv_transfer_params")
    if isinstance(params, dict) and params.get("do_remote_prefill"):
        return convert(fields, _Offered).kv_transfer_params
    return None


class _TransferError(Exception):
    pass


class TransferPeers:
    """The client for the prefill engines that `--kv-peer` names."""

    def __init__(self, engine: Engine, trusted: Iterable[Address]) -> None:
        self._engine = engine
        self._roots = {(address.host, address.port): address.root for address in trusted}
        self._releases = Background()
        self.num_failed = 0

    async def __aenter__(self) -> None:
        connector = aiohttp.TCPConnector(limit=0)  # a release must not queue behind transfers
        self._session = aiohttp.ClientSession(connector=connector, timeout=_CALL_TIMEOUT)

    async def __aexit__(self, *_: object) -> None:
        self._releases.cancel()
        await self._session.close()

    async def receive(self, offer: Offer, sequence: Sequence) -> None:
        """Submits the sequence and fills its blocks. On a failure, the caller must abort it."""
        peer = f"{offer.remote_host}:{offer.remote_port}"
        try:
            if (url := self._url(offer)) is None:
                raise _TransferError("it is not among this engine's --kv-peer addresses")
            has_room = asyncio.Event()
            sequence.on_room = has_room.set
            self._engine.submit(sequence)
            await has_room.wait()
            await self._pull(url, sequence)
        except (_TransferError, aiohttp.ClientError, TimeoutError) as error:
            self.num_failed += 1
            message = f"The KV transfer from {peer} failed: {str(error) or 'it timed out'}."
            log.warning("%s", message)
            raise InvalidRequestError("kv_transfer_params", message, status=500) from None
        self._engine.end_receiving(sequence)

    def release(self, offer: Offer) -> None:
        """Releases the offered blocks in the background, so a cancelled handler can call it too."""
        if url := self._url(offer):
            self._releases.start(self._delete(url))

    def _url(self, offer: Offer) -> str | None:
        root = self._roots.get((offer.remote_host, offer.remote_port))
        return root and root + ROUTE.format(id=offer.remote_request_id)

    async def _pull(self, url: str, sequence: Sequence) -> None:
        store, wanted, digest = self._engine.store, sequence.to_receive, prompt_digest(sequence)
        slice_tokens = max(1, _SLICE_BYTES // max(1, store.bytes_per_token))
        for offset in range(0, len(wanted), slice_tokens):
            positions = wanted[offset : offset + slice_tokens]
            await store.write(sequence.blocks, positions, await self._get(url, positions, digest))

    async def _get(self, url: str, positions: range, digest: str) -> bytes:
        store, query = self._engine.store, {"start": positions.start, "stop": positions.stop}
        async with self._session.get(url, params=query, allow_redirects=False) as reply:
            if reply.status != 200:
                raise _TransferError(_refusal(reply.status, await reply.read()))
            if (theirs := reply.headers.get(FORMAT_HEADER)) != store.format:
                raise _TransferError(f"it has {theirs}, and this engine {store.format}")
            if reply.headers.get(PROMPT_HEADER) != digest:
                raise _TransferError("its blocks are of another prompt or cache_salt")
            if reply.content_length != len(positions) * store.bytes_per_token:
                raise _TransferError("it sent the wrong number of bytes")
            return await reply.read()

    async def _delete(self, url: str) -> None:
        with contextlib.suppress(aiohttp.ClientError, TimeoutError):  # then the lease expires
            async with self._session.delete(url, allow_redirects=False):
                pass


def _refusal(status: int, body: bytes) -> str:
    with contextlib.suppress(ValueError, LookupError, TypeError):
        return f"it answered {status} ({msgspec.json.decode(body)['error']['message']})"
    return f"it answered {status}"
