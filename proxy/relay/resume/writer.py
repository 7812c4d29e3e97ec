"""What the writers of all APIs have in common."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, Literal, NamedTuple

Json = dict[str, Any]
Kind = Literal["reasoning", "text"]


class Text(NamedTuple):
    kind: Kind
    text: str


@dataclass
class Delta:
    """What one chunk of a continuation adds to the answer."""

    texts: list[Text] = field(default_factory=list)
    tool_calls: list[Json] = field(default_factory=list)
    """The tool calls, in the form that a chat chunk gives them."""
    token_ids: list[int] = field(default_factory=list)
    logprobs: Any = None


class ResumedUsage(NamedTuple):
    """The tokens of the original prompt, and of the whole answer."""

    prompt_tokens: int
    output_tokens: int
    cached_tokens: int | None = None
    reasoning_tokens: int | None = None


class Ending(NamedTuple):
    reason: str
    """A chat's finish reason."""
    stop: str | int | None
    """The stop string or stop token that was reached."""
    last: Delta
    usage: ResumedUsage
    fingerprint: str | None


class Writer(ABC):
    """Reads the events that a client has been sent, and writes those that follow them."""

    def __init__(self) -> None:
        self.model: str | None = None
        self.pieces: list[Text] = []
        """The text and reasoning that the client has."""
        self.prompt_tokens: int | None = None
        self.prompt_ids: list[int] | None = None
        self.answer_ids: list[int] = []
        self.num_last_ids = 0
        """How many of those ids came in the last event."""
        self.reasoning_tokens = 0
        """How many of those ids came before the text that followed the reasoning."""

    @property
    def blocks(self) -> list[Text]:
        """The pieces, with those of one kind in a row joined."""
        runs = groupby(self.pieces, lambda piece: piece.kind)
        return [Text(kind, "".join(piece.text for piece in run)) for kind, run in runs]

    @abstractmethod
    def read(self, event: Json) -> None:
        """Takes the next of the events that were sent before the break."""

    @abstractmethod
    def write(self, delta: Delta, usage: ResumedUsage) -> list[bytes]: ...

    @abstractmethod
    def end(self, ending: Ending) -> list[bytes]: ...
