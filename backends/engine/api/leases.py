"""The prefill side of a KV transfer, which holds a prompt's blocks while a decoder reads them."""

import asyncio
import secrets
from dataclasses import dataclass

from aiohttp import web

from backends.chat_apis.fields import InvalidRequestError
from backends.engine.engine import Engine
from backends.engine.sequence import Sequence
from backends.engine.transfer import prompt_digest

ROUTE = "/kv_leases/{id}"
FORMAT_HEADER = "x-tokenlane-kv-format"
PROMPT_HEADER = "x-tokenlane-kv-prompt"


@dataclass
class _Lease:
    sequence: Sequence
    prompt_digest: str
    expiry: asyncio.TimerHandle


class Leases:
    """The prefilled sequences, whose blocks are held until they are released or expire."""

    def __init__(self, engine: Engine, duration_s: float) -> None:
        self._engine = engine
        self._duration_s = duration_s
        self._engine_id = secrets.token_hex(16)
        self._by_id: dict[str, _Lease] = {}
        self.num_expired = 0

    def offer(self, sequence: Sequence, http: web.Request) -> dict[str, object]:
        """The `kv_transfer_params` with which a decoder can read a sequence that has ended."""
        host, port = http.url.raw_host, http.url.port  # as the proxy reaches this engine
        lease_id = secrets.token_hex(16)  # whoever knows it may read the blocks
        self._by_id[lease_id] = _Lease(sequence, prompt_digest(sequence), self._expiry(lease_id))
        return {
            "do_remote_prefill": True,
            "do_remote_decode": False,
            "remote_engine_id": self._engine_id,
            "remote_request_id": lease_id,
            "remote_block_ids": [sequence.blocks],
            "remote_host": host,
            "remote_port": port,
            "remote_num_tokens": sequence.num_prompt_tokens,
            "remote_prefill_cached_tokens": sequence.num_cached,
        }

    async def read(self, http: web.Request) -> web.Response:
        lease = self._find(lease_id := http.match_info["id"])
        try:
            positions = range(int(http.query["start"]), int(http.query["stop"]))
        except (KeyError, ValueError):
            raise InvalidRequestError(None, "`start` and `stop` must be numbers.") from None
        if not 0 <= positions.start < positions.stop <= lease.sequence.num_prompt_tokens:
            raise InvalidRequestError(None, "Those positions are not in the leased prompt.")
        lease.expiry.cancel()
        lease.expiry = self._expiry(lease_id)
        store = self._engine.store
        data = await store.read(lease.sequence.blocks, positions)
        self._find(lease_id)  # if it ended meanwhile, the blocks may have been overwritten
        headers = {FORMAT_HEADER: store.format, PROMPT_HEADER: lease.prompt_digest}
        return web.Response(body=data, headers=headers)

    async def release(self, http: web.Request) -> web.Response:
        self._end(http.match_info["id"])
        return web.Response(status=204)

    def _find(self, lease_id: str) -> _Lease:
        if lease_id not in self._by_id:
            raise InvalidRequestError(None, "The lease has expired or been released.", status=404)
        return self._by_id[lease_id]

    def _expiry(self, lease_id: str) -> asyncio.TimerHandle:
        return asyncio.get_running_loop().call_later(self._duration_s, self._expire, lease_id)

    def _expire(self, lease_id: str) -> None:
        self.num_expired += 1
        self._end(lease_id)

    def _end(self, lease_id: str) -> None:
        if lease := self._by_id.pop(lease_id, None):
            lease.expiry.cancel()
            self._engine.end_lease(lease.sequence)
