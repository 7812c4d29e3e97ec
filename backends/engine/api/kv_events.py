"""Publishes the changes of the prefix cache over ZMQ, in vLLM's format."""

import asyncio
import contextlib
import time
from collections import deque
from itertools import count
from typing import Any

import msgspec
import zmq
import zmq.asyncio

from backends.engine.blocks import BlockManager, CacheEvent, Cleared, Removed, Stored
from backends.engine.engine import EngineError

_TOPIC = b""
_REPLAY_BATCHES = 10_000
_MAX_UNSENT_BATCHES = 100_000
_END_OF_REPLAY = [b"", b"\xff" * 8, b""]


class Publisher:
    """Sends the block manager's events. It encodes and sends them while the model runs."""

    def __init__(self, blocks: BlockManager) -> None:
        self._blocks = blocks
        self._events: asyncio.Queue[CacheEvent] = asyncio.Queue()
        self._sent: deque[list[bytes]] = deque(maxlen=_REPLAY_BATCHES)
        self._context = zmq.asyncio.Context()
        self._context.setsockopt(zmq.SNDHWM, _MAX_UNSENT_BATCHES)
        self._live = self._context.socket(zmq.PUB)
        self._replay = self._context.socket(zmq.ROUTER)
        self.source: dict[str, object] = {}
        """The publisher's entry in `/kv_event_sources`."""
        blocks.on_event = self._events.put_nowait

    def bind(self, addresses: list[str], port: int, replay_port: int) -> None:
        self.source = {
            "enable_kv_cache_events": True,
            "publisher": "zmq",
            "endpoint": _bind(self._live, addresses, port),
            "replay_endpoint": _bind(self._replay, addresses, replay_port),
            "buffer_steps": _REPLAY_BATCHES,
            "hwm": _MAX_UNSENT_BATCHES,
            "topic": _TOPIC.decode(),
        }

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._publish())
            tasks.create_task(self._answer_replays())

    def close(self) -> None:
        self._blocks.on_event = None
        self._context.destroy(linger=0)

    async def _publish(self) -> None:
        for number in count():
            events = [await self._events.get()]
            events += [self._events.get_nowait() for _ in range(self._events.qsize())]
            batch = [time.time(), [self._as_vllm_event(event) for event in events], 0]
            self._sent.append([_TOPIC, number.to_bytes(8), msgspec.msgpack.encode(batch)])
            await self._live.send_multipart(self._sent[-1])

    async def _answer_replays(self) -> None:
        while True:
            with contextlib.suppress(ValueError):  # not the three frames of a replay request
                client, _, first = await self._replay.recv_multipart()
                wanted = [each for each in self._sent if each[1] >= first.rjust(8, b"\0")]
                for frames in (*wanted, _END_OF_REPLAY):
                    await self._replay.send_multipart([client, b"", *frames])
                    await asyncio.sleep(0)  # a long replay must not hold up the steps

    def _as_vllm_event(self, event: CacheEvent) -> dict[str, Any]:
        common = {"medium": "GPU", "group_idx": 0}  # vLLM's main cache is `GPU` on any device
        match event:
            case Stored(hashes, parent, tokens, cache_salt):
                first_keys = [cache_salt] if cache_salt and parent is None else None
                return {
                    "type": "BlockStored",
                    "block_hashes": [_as_int(digest) for digest in hashes],
                    "parent_block_hash": None if parent is None else _as_int(parent),
                    "token_ids": tokens.tolist(),
                    "block_size": self._blocks.block_tokens,
                    "lora_id": None,
                    "lora_name": None,
                    "extra_keys": [first_keys] + [None] * (len(hashes) - 1),
                    "kv_cache_spec_kind": "full_attention",
                } | common
            case Removed(digest):
                return {"type": "BlockRemoved", "block_hashes": [_as_int(digest)]} | common
            case Cleared():
                return {"type": "AllBlocksCleared"}


def _bind(socket: zmq.asyncio.Socket, addresses: list[str], port: int) -> str:
    """Binds the socket. The endpoint returned has a wildcard, which means the server's host."""
    for address in addresses:
        socket.setsockopt(zmq.IPV6, is_ipv6 := ":" in address)
        try:
            socket.bind(f"tcp://[{address}]:{port}" if is_ipv6 else f"tcp://{address}:{port}")
        except zmq.ZMQError as error:
            raise EngineError(f"cannot publish KV events: {error.strerror}") from None
        port = int(socket.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])
    return f"tcp://*:{port}"


def _as_int(digest: bytes) -> int:
    return int.from_bytes(digest[-8:])
