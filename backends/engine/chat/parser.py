"""Splits an answer into reasoning, text and tool calls while it is being generated."""

import json
import re
from collections.abc import Callable, Collection
from typing import Literal, NamedTuple

from backends.engine.chat.conversation import Reasoning
from backends.engine.chat.formats import END_THINK, MARKER, THINK, ToolFormat

Kind = Literal["reasoning", "text", "call", "arguments"]

# How a call that has no marker begins, without its whitespace.
_BARE_CALL_STARTS = ('{"name"', '{"type":"function"')
_AROUND_CALLS = "[],; \n\t\r"


class ParsedDelta(NamedTuple):
    kind: Kind
    text: str
    """The text, or for a `call` the tool's name. Later `arguments` belong to that call."""


class AnswerParser:
    """A state machine. Each state takes what it can from the buffer, or moves to another state.

    Text that could be the start of a marker is held until the next piece settles it.
    """

    def __init__(
        self,
        tool_format: ToolFormat,
        tool_names: Collection[str] = (),
        reasoning: Reasoning = "none",
        is_parallel: bool = True,
    ) -> None:
        self._format = tool_format
        self._names = tool_names
        self._is_parallel = is_parallel
        names = "|".join(map(re.escape, tool_names))
        self._head = re.compile(tool_format.head_pattern.replace("NAME", names))
        self._buffer = ""
        self._deltas: list[ParsedDelta] = []
        self._has_ended = False
        self._skips_whitespace = reasoning == "open"
        self._arguments = _ObjectEnd()
        starts = {"none": self._start, "optional": self._before_reasoning, "open": self._reasoning}
        self._state: Callable[[], None] = starts[reasoning]
        self.num_calls = 0

    @property
    def is_reasoning(self) -> bool:
        return self._state == self._reasoning

    @property
    def is_complete(self) -> bool:
        """Whether it has the one call that was allowed, so that the answer can end."""
        return self._state == self._discard

    def feed(self, text: str, is_last: bool = False) -> list[ParsedDelta]:
        self._buffer += text
        self._deltas, self._has_ended = [], is_last
        state = None
        while state != self._state:
            if self._skips_whitespace:
                self._buffer = self._buffer.lstrip()
                self._skips_whitespace = not self._buffer
            (state := self._state)()
        return self._deltas

    def skip(self, text: str) -> None:
        """Moves past the start of an answer that is being continued, and gives none of it."""
        self.feed(text)
        self._buffer = ""

    def _before_reasoning(self) -> None:
        begun = self._buffer.lstrip()
        if begun.startswith(THINK):
            self._buffer, self._skips_whitespace = begun.removeprefix(THINK), True
            self._state = self._reasoning
        elif self._has_ended or not THINK.startswith(begun):
            self._state = self._start

    def _reasoning(self) -> None:
        if self._emit_until(END_THINK, "reasoning"):
            self._buffer, self._skips_whitespace = self._buffer.removeprefix(END_THINK), True
            self._state = self._start

    def _start(self) -> None:
        """Checks for a call at the start, which is the only place for one that has no marker."""
        if not self._names or self._format.opener:
            self._state = self._text
            return
        begun = "".join(self._buffer.split())
        if begun.startswith(_BARE_CALL_STARTS):
            self._state = self._calls
        elif self._has_ended or not any(each.startswith(begun) for each in _BARE_CALL_STARTS):
            self._state = self._text

    def _text(self) -> None:
        if not (self._names and self._format.opener):
            self._emit("text", len(self._buffer))
        elif self._emit_until(self._format.opener, "text"):
            self._state = self._calls

    def _calls(self) -> None:
        if head := self._head.search(self._buffer):
            self._read_unstreamed(self._buffer[: head.start()])
            self._buffer = self._buffer[head.end() :]
            if self._is_parallel or not self.num_calls:
                self._begin_call(head[1])
                self._arguments, self._state = _ObjectEnd(), self._call_arguments
            else:
                self._state = self._discard
        elif self._has_ended:
            self._read_unstreamed(self._buffer)

    def _call_arguments(self) -> None:
        end = self._arguments.find(self._buffer)
        self._emit("arguments", end or len(self._buffer))
        if end and not self._is_parallel:
            self._state = self._discard
        elif end:
            self._state = self._call_tail if self._format.tail else self._calls

    def _call_tail(self) -> None:
        """Skips the rest of the object around the arguments, where Mistral writes an id."""
        _, brace, self._buffer = self._buffer.partition("}")
        if brace:
            self._state = self._calls

    def _discard(self) -> None:
        self._buffer = ""

    def _read_unstreamed(self, text: str) -> None:
        """Takes what lies between calls: text, or a call with its keys in an odd order."""
        for part in MARKER.split(text)[::2]:
            if call := self._whole_call(part.strip(_AROUND_CALLS)):
                if self._is_parallel or not self.num_calls:
                    self._begin_call(call[0])
                    self._deltas.append(ParsedDelta("arguments", call[1]))
            elif part.strip(_AROUND_CALLS):
                self._deltas.append(ParsedDelta("text", part))

    def _whole_call(self, text: str) -> tuple[str, str] | None:
        try:
            fields = json.loads(text)
        except (ValueError, RecursionError):
            return None
        match fields:
            case {"name": str(name)} if name in self._names:
                arguments = fields.get("arguments", fields.get("parameters", {}))
                is_text = isinstance(arguments, str)
                return name, arguments if is_text else json.dumps(arguments, ensure_ascii=False)
        return None

    def _begin_call(self, name: str) -> None:
        self.num_calls += 1
        self._deltas.append(ParsedDelta("call", name))

    def _emit_until(self, marker: str, kind: Kind) -> bool:
        """Whether the buffer now starts with the marker. Whitespace before a marker is dropped."""
        text, found, _ = self._buffer.partition(marker)
        if not found:
            sizes = range(len(marker) - 1, 0, -1)
            text = text.removesuffix(
                next((marker[:n] for n in sizes if text.endswith(marker[:n])), "")
            )
        self._emit(kind, len(self._buffer if self._has_ended and not found else text.rstrip()))
        if found:
            self._buffer = self._buffer.lstrip()
        return bool(found)

    def _emit(self, kind: Kind, length: int) -> None:
        if length:
            self._deltas.append(ParsedDelta(kind, self._buffer[:length]))
            self._buffer = self._buffer[length:]


class _ObjectEnd:
    """Finds where a JSON object ends, in text that arrives in pieces."""

    def __init__(self) -> None:
        self._depth = 0
        self._is_in_string = self._is_escaped = False

    def find(self, piece: str) -> int | None:
        """The offset just past its closing brace, if that is in this piece."""
        for offset, character in enumerate(piece, start=1):
            if self._is_escaped:
                self._is_escaped = False
            elif character == '"':
                self._is_in_string = not self._is_in_string
            elif self._is_in_string:
                self._is_escaped = character == "\\"
            elif character in "{}":
                self._depth += 1 if character == "{" else -1
                if not self._depth:
                    return offset
        return None
