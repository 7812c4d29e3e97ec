"""Turns the chunks of a continuation into the rest of the client's stream."""

from dataclasses import dataclass

import msgspec

from backends.chat_apis.stop_strings import StopStrings
from proxy.protocol import errors
from proxy.protocol.sse import event_data
from proxy.relay.filters import Filter
from proxy.relay.observers import failure_in
from proxy.relay.resume.chunks import delta_in, prompt_ids_in
from proxy.relay.resume.writer import Delta, Ending, Json, ResumedUsage, Text, Writer
from proxy.relay.usage import note_usage
from tracing.timeline import Answer

# A closing marker, some whitespace and an end token give no text.
_MAX_SILENT_TOKENS = 4


@dataclass(frozen=True)
class ResumePoint:
    """Where an answer broke off, in tokens."""

    prompt_ids: list[int]
    answer_ids: list[int]
    unsent: str = ""
    """The end of those tokens' text, which the backend that broke off was still holding back."""
    reasoning_tokens: int = 0


class Splice(Filter):
    def __init__(
        self, writer: Writer, point: ResumePoint, stops: list[str], is_spent: bool
    ) -> None:
        """`is_spent` says that the answer has reached its cap, and lacks only its ending."""
        self._writer, self._point, self._is_spent = writer, point, is_spent
        self._kind, sent = writer.blocks[-1]
        sent = sent[-max(map(len, stops), default=1) :]
        (trial := StopStrings(stops)).release(sent + point.unsent)
        self.matches_stops = bool(trial.held)
        """Whether a stop string may straddle the break, where no backend could see it whole."""
        self._num_sent_held = max(0, len(trial.held) - len(point.unsent))
        self._stops = StopStrings(stops if self.matches_stops else [])
        self._stops.held = max(trial.held, point.unsent, key=len)
        self._num_tokens = 0
        self.has_our_ids = False
        """Whether the server used our token ids. One that ignores them starts the answer again."""
        self._has_output = False
        self._has_answer = self._kind == "text"
        self._finish: tuple[str, str | int | None, Delta] | None = None
        self._reported = Answer()

    def feed(self, events: list[bytes], now: float) -> list[bytes]:
        written: list[bytes] = []
        for event in events:
            if self.error:
                break
            try:
                written += self._translate(event)
            except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
                self.error = errors.BROKEN
        return written

    def _translate(self, event: bytes) -> list[bytes]:
        if (data := event_data(event)) is None:
            return [event]
        if data == b"[DONE]":
            return self._end()
        chunk = msgspec.json.decode(data, type=Json)
        if chunk.get("error"):
            self.error = failure_in(chunk["error"])
            return []
        point = self._point
        self.has_our_ids = (
            self.has_our_ids or prompt_ids_in(chunk) == point.prompt_ids + point.answer_ids
        )
        if not self.has_our_ids:
            self.error = errors.NOT_CONTINUED
            return []
        if chunk.get("usage"):
            note_usage(self._reported, chunk["usage"])
        self._reported.fingerprint = chunk.get("system_fingerprint") or self._reported.fingerprint
        return [each for choice in chunk["choices"] for each in self._take_choice(choice)]

    def _take_choice(self, choice: Json) -> list[bytes]:
        reason, stop = choice.get("finish_reason"), choice.get("stop_reason")
        if reason in ("abort", "error"):
            self.error = errors.ABORTED
            return []
        delta = Delta() if self._is_spent else delta_in(choice)
        self._num_tokens += len(delta.token_ids)
        if self._is_misparsed(delta, reason, stop):
            self.error = errors.NOT_CONTINUED
            return []
        delta.texts = [each for text in delta.texts for each in self._release(text)]
        if has_ended_early := bool(self._stops.reached or self._is_spent):
            self.error = errors.BROKEN  # the answer is whole, so this only ends the backend's call
            reason, stop = "length" if self._is_spent else "stop", self._stops.reached
        if delta.tool_calls or reason:
            delta.texts += self._flush(is_before_marker=bool(delta.tool_calls))
        if not reason:
            return self._writer.write(delta, self._usage())
        self._finish = reason, stop, delta
        return self._end() if has_ended_early else []

    def _is_misparsed(self, delta: Delta, reason: str | None, stop: object) -> bool:
        """Whether the backend's parser has lost its place, so that the answer would be lost too."""
        kinds = [each.kind for each in delta.texts]
        if not self._has_output and self._kind == "text" and kinds[:1] == ["reasoning"]:
            return True
        self._has_output |= bool(kinds or delta.tool_calls)
        self._has_answer |= "text" in kinds or bool(delta.tool_calls)
        is_swallowed = not self._has_output and self._num_tokens > _MAX_SILENT_TOKENS
        return bool(reason and not stop) and (
            is_swallowed or (reason == "stop" and not self._has_answer)
        )

    def _release(self, piece: Text) -> list[Text]:
        if self._stops.reached:
            return []
        before = self._flush(is_before_marker=True) if piece.kind != self._kind else []
        self._kind = piece.kind
        return before + self._unsent_part(self._stops.release(piece.text))

    def _flush(self, is_before_marker: bool) -> list[Text]:
        """Gives up the held text. Parsers drop the whitespace before a marker, and so does this."""
        held, self._stops.held = self._stops.held, ""
        texts = self._unsent_part(held)
        return [each for each in texts if each.text.strip() or not is_before_marker]

    def _unsent_part(self, text: str) -> list[Text]:
        unsent = text[self._num_sent_held :]
        self._num_sent_held -= len(text) - len(unsent)
        return [Text(self._kind, unsent)] if unsent else []

    def _end(self) -> list[bytes]:
        if self._finish is None:
            self.error = errors.BROKEN
            return []
        return self._writer.end(Ending(*self._finish, self._usage(), self._reported.fingerprint))

    def _usage(self) -> ResumedUsage:
        point, reported = self._point, self._reported
        prompt_tokens, cached_tokens = len(point.prompt_ids), reported.cached_tokens
        return ResumedUsage(
            prompt_tokens,
            len(point.answer_ids) + self._num_tokens,
            cached_tokens and min(cached_tokens, prompt_tokens),
            point.reasoning_tokens + (reported.reasoning_tokens or 0),
        )
