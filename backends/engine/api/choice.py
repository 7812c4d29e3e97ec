"""Turns one sequence's tokens into the text, reasoning and tool calls of a choice."""

from typing import NamedTuple

from backends.chat_apis.fields import InvalidRequestError
from backends.chat_apis.stop_strings import StopStrings
from backends.engine.chat.parser import AnswerParser, ParsedDelta
from backends.engine.engine import Tokenizer
from backends.engine.sequence import FinishReason, Sequence, TokenLogprobs


class OutputPiece(NamedTuple):
    """What one token adds to a choice."""

    choice: "OutputChoice"
    token: int
    deltas: list[ParsedDelta]
    logprobs: TokenLogprobs | None


class OutputChoice:
    """One of a request's outputs, as far as its tokens have been read."""

    def __init__(
        self,
        index: int,
        sequence: Sequence,
        tokenizer: Tokenizer,
        stop_strings: list[str],
        parser: AnswerParser | None,
    ) -> None:
        self.index = index
        self.sequence = sequence
        self._decode = tokenizer.decoder(sequence.tokens)
        self._eos_tokens = tokenizer.end_tokens
        self._stops = StopStrings(stop_strings)
        self._parser = parser
        # The decoder leaves special tokens out, but the parser needs these.
        markers = tokenizer.chat_format.marker_tokens if parser else {}
        self._markers = {token: text for text, token in markers.items()}
        self.num_tokens = 0
        self.num_reasoning_tokens = 0
        self.finish_reason: FinishReason | None = None
        self.stop_reason: str | int | None = None
        """The client's stop string or stop token that ended it."""

    @property
    def has_calls(self) -> bool:
        return self._parser is not None and self._parser.num_calls > 0

    def read(self, token: int) -> OutputPiece:
        """Takes the next token. It may finish the choice while the sequence is still running."""
        sequence, parser = self.sequence, self._parser
        logprobs = None if sequence.logprobs is None else sequence.logprobs[self.num_tokens]
        self.num_tokens += 1
        text = self._read_text(token)
        if parser is None:
            return OutputPiece(self, token, [ParsedDelta("text", text)] if text else [], logprobs)
        was_reasoning = parser.is_reasoning
        deltas = parser.feed(text, is_last=self.finish_reason is not None)
        self.num_reasoning_tokens += was_reasoning or parser.is_reasoning
        if parser.is_complete:
            self.finish_reason = "stop"
        return OutputPiece(self, token, deltas, logprobs)

    def _read_text(self, token: int) -> str:
        sequence, text = self.sequence, ""
        if token not in sequence.end_tokens:
            text = self._markers.get(token) or self._decode(token)
            may_stop = self.num_tokens > sequence.sampling.min_tokens
            text = self._stops.release(text) if may_stop else text
        elif sequence.grammar and sequence.grammar.error:
            raise InvalidRequestError(
                None, f"The schema cannot be enforced: {sequence.grammar.error}."
            )
        elif token not in self._eos_tokens:
            self.stop_reason = token
        if self._stops.reached:
            self.finish_reason, self.stop_reason = "stop", self._stops.reached
        elif sequence.finish_reason and self.num_tokens == sequence.num_output_tokens:
            self.finish_reason = sequence.finish_reason
            text += self._stops.held
        return text
