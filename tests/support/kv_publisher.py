"""A publisher of KV events on real ZMQ sockets, whose batches a test writes."""

import asyncio
from collections import deque

import msgspec
import zmq
import zmq.asyncio

BLOCK_TOKENS = 4


def names_of(tokens, namespace=0, size=BLOCK_TOKENS):
    ends = range(size, len(tokens) + 1, size)
    return [hash((namespace, *tokens[:end])) % 2**64 for end in ends]


def stored(tokens, first=0, namespace=0, **fields):
    """The prompt's whole blocks, from the one numbered `first`."""
    size = fields.get("block_size", BLOCK_TOKENS)
    names = names_of(tokens, namespace, size)
    return {
        "type": "BlockStored",
        "block_hashes": names[first:],
        "parent_block_hash": names[first - 1] if first else None,
        "token_ids": list(tokens[first * size : len(names) * size]),
        "block_size": size,
        "lora_id": None,
        "medium": "GPU",
        "lora_name": None,
    } | fields


def removed(tokens, first=0, **fields):
    names = names_of(tokens)[first:][::-1]
    return {"type": "BlockRemoved", "block_hashes": names, "medium": "GPU"} | fields


CLEARED = {"type": "AllBlocksCleared"}


def batch(*events):
    return msgspec.msgpack.encode([0.0, events, 0])


class Publisher:
    def __init__(self, log_batches=10_000, replays=True, replay_topic=(b"kv",), connects_to=None):
        self.log = deque(maxlen=log_batches)
        self.replays, self.replay_topic, self.connects_to = replays, replay_topic, connects_to
        self.port = self.replay_port = self.num_sent = 0
        self.dropped_in_replay = set()
        """Each is dropped once, as a full queue would."""

    @property
    def source(self):
        replay_endpoint = f"tcp://*:{self.replay_port}" if self.replays else None
        return {"endpoint": f"tcp://*:{self.port}", "replay_endpoint": replay_endpoint}

    async def start(self):
        self._context = zmq.asyncio.Context()
        self._context.setsockopt(zmq.SNDHWM, 0)
        self._live, self._router = self._context.socket(zmq.XPUB), self._context.socket(zmq.ROUTER)
        if self.connects_to:
            self._live.connect(self.connects_to)
        else:
            self.port = _bind(self._live, self.port)
        self.replay_port = _bind(self._router, self.replay_port)
        self._replaying = asyncio.create_task(self._replay())

    async def stop(self):
        self._replaying.cancel()
        self._context.destroy(linger=0)

    async def subscribed(self, is_subscribed=True):
        async with asyncio.timeout(20):
            while (await self._live.recv())[0] != is_subscribed:
                pass

    def lose(self, *events):
        """Only into the log."""
        payload = events[0] if isinstance(events[0], bytes) else batch(*events)
        self.log.append((self.num_sent, payload))
        self.num_sent += 1
        return [b"kv", (self.num_sent - 1).to_bytes(8), payload]

    def send(self, *events):
        self.send_frames(self.lose(*events))

    def send_frames(self, frames):
        self._live.send_multipart(frames)

    async def _replay(self):
        while True:
            client, _, first = await self._router.recv_multipart()
            for number, payload in [*self.log, (2**64 - 1, b"")]:
                if number in self.dropped_in_replay:
                    self.dropped_in_replay.remove(number)
                elif number >= int.from_bytes(first):
                    frames = [client, b"", *self.replay_topic, number.to_bytes(8), payload]
                    await self._router.send_multipart(frames)


def _bind(socket, port):
    socket.bind(f"tcp://127.0.0.1:{port}")
    return int(socket.last_endpoint.rpartition(b":")[2])
