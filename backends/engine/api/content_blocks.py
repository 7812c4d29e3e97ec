"""The base of the Messages and Responses APIs, whose output is a list of numbered blocks."""

from abc import abstractmethod
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass, field
from typing import Literal

from backends.chat_apis.fields import InvalidRequestError, Json
from backends.engine.api.choice import OutputPiece
from backends.engine.api.generation import Generation
from backends.engine.api.replies import Reply, new_id
from backends.engine.engine import Engine

BlockKind = Literal["reasoning", "text", "call"]
Event = tuple[str, Json]

_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "call"}


@dataclass
class Block:
    index: int
    kind: BlockKind
    id: str
    tool_name: str = ""
    text: str = ""
    """Its text, or for a call its arguments."""
    logprobs: list[Json] = field(default_factory=list)


class BlocksReply(Reply):
    """A reply of one choice. A subclass gives the events that start, extend and end a block."""

    def __init__(self, engine: Engine, generation: Generation, fields: Json) -> None:
        super().__init__(engine, generation, fields)
        if len(generation.choices) > 1:
            raise InvalidRequestError("n", "`n` is not supported by this API.")
        self._choice = generation.choices[0]
        self._blocks: list[Block] = []
        self._unsent_logprobs: list[Json] = []

    async def whole(self) -> Json:
        async for _ in self._events():
            pass
        return self._whole()

    async def events(self) -> AsyncIterator[bytes]:
        async for event in self._events():
            yield self._encode(event)

    async def _events(self) -> AsyncIterator[Event]:
        async for piece in self._generation.pieces():
            for event in self._events_of(piece):
                yield event

    def _events_of(self, piece: OutputPiece) -> Iterator[Event]:
        if self._choice.num_tokens == 1:
            yield from self._start()
        if piece.logprobs:
            self._unsent_logprobs.append(self._logprobs_entry(piece.token, piece.logprobs))
        for kind, text in piece.deltas:
            if kind == "call":
                yield from self._next_block(kind, tool_name=text)
                continue
            if kind != "arguments" and not (self._blocks and self._blocks[-1].kind == kind):
                yield from self._next_block(kind)
            block, logprobs, self._unsent_logprobs = self._blocks[-1], self._unsent_logprobs, []
            block.text += text
            block.logprobs += logprobs
            yield self._block_delta(block, text, logprobs)
        if self._choice.finish_reason:
            if not self._blocks:  # clients expect an empty answer to have a block too
                yield from self._next_block("text")
            yield from self._block_end(self._blocks[-1])
            yield from self._end()

    def _next_block(self, kind: BlockKind, tool_name: str = "") -> Iterator[Event]:
        self._blocks.append(Block(len(self._blocks), kind, new_id(_ID_PREFIXES[kind]), tool_name))
        if len(self._blocks) > 1:
            yield from self._block_end(self._blocks[-2])
        yield from self._block_start(self._blocks[-1])

    @abstractmethod
    def _whole(self) -> Json: ...

    @abstractmethod
    def _encode(self, event: Event) -> bytes: ...

    @abstractmethod
    def _start(self) -> Iterator[Event]: ...

    @abstractmethod
    def _block_start(self, block: Block) -> Iterator[Event]: ...

    @abstractmethod
    def _block_delta(self, block: Block, text: str, logprobs: list[Json]) -> Event: ...

    @abstractmethod
    def _block_end(self, block: Block) -> Iterator[Event]: ...

    @abstractmethod
    def _end(self) -> Iterator[Event]: ...
