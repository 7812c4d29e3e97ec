"""Divides a request's whole time into phases, and finds the one that cost it a target."""

from collections import defaultdict
from itertools import accumulate
from typing import Literal, NamedTuple

from msgspec import Struct

from tracing.judge import TargetName
from tracing.records import AttemptRecord, LegRecord, Record

# A shorter time between two phases is counted as part of its neighbour.
_MIN_PHASE_MS = 1.0
_ROUNDING_MS = 0.1

Kind = Literal["overhead", "queue", "prefill", "transfer", "decode", "fault"]


class Phase(Struct):
    name: str
    kind: Kind
    start_ms: float
    end_ms: float
    cause: str
    """`client`, `queue`, `retry`, `prefill`, `transfer`, `decode` or `reply`."""
    detail: str | None = None
    """The error's code, or what held the request in the queue."""
    backend: str | None = None


class Miss(NamedTuple):
    target: str
    """`ttft`, `tpot` or `total`, or `answer` for a request that was not served whole."""
    cause: str
    """`error`, `proxy`, or the cause of the phases that took longest."""
    detail: str | None = None
    backend: str | None = None


class Waterfall:
    """A request's phases. Each starts where the one before ends, so all time is accounted for."""

    def __init__(self, record: Record, is_running: bool = False) -> None:
        self.phases: list[Phase] = []
        self._record, self._is_running, self._at_ms = record, is_running, 0.0
        self._has_streamed = False
        self._broken: tuple[str, str | None, str | None] | None = None
        self._tokens_ms = _tokens_ms(record)
        self._due_to: tuple[str, str | None, str | None] = "client", None, None
        """The cause, the detail and the backend of the phases that are being added."""
        self._add_if_long("receiving the request", "overhead", record.upload_ms)
        self._due_to = "queue", None, None
        self._add_if_long("tokenizing", "overhead", self._at_ms + (record.tokenize_ms or 0))
        for attempt in record.attempts:
            self._add_attempt(attempt)
        self._due_to = "client", None, None
        if record.attempts:
            self._add_if_long("sending the rest to the client", "overhead", record.ended_ms)
        elif record.error:
            self._add(f"checking the request, then {record.error}", "fault", record.ended_ms)
        else:
            self._add("receiving and checking the request", "overhead", record.ended_ms)
        self.phases[-1].end_ms = record.ended_ms

    def _add(self, name: str, kind: Kind, until_ms: float) -> None:
        until_ms = max(self._at_ms, min(until_ms, self._record.ended_ms))
        self.phases.append(Phase(name, kind, self._at_ms, until_ms, *self._due_to))
        self._at_ms = until_ms

    def _add_if_long(self, name: str, kind: Kind, until_ms: float) -> None:
        if until_ms - self._at_ms >= _MIN_PHASE_MS:
            self._add(name, kind, until_ms)

    def _attribute(self, cause: str, detail: str | None, backend: str | None) -> None:
        """Says what the next phases are due to. Until a stream goes on, that is its break."""
        self._due_to = self._broken or (cause, detail, backend)

    def _add_attempt(self, attempt: AttemptRecord) -> None:
        name = "queue for resumption" if self._has_streamed else "queue"
        if attempt.held_by == "cache_room":
            name = "waiting for cache room"
        elif attempt.held_by:
            name = f"queue, held by {attempt.held_by}"
        if attempt.held_by != "cache_room" and attempt is self._record.attempts[0]:
            self._due_to = "queue", "cache_room", None
            until_ms = min(self._at_ms + self._record.room_wait_ms, attempt.decided_ms)
            self._add_if_long("waiting for cache room", "queue", until_ms)
        self._attribute("queue", attempt.held_by, None)
        if not attempt.legs and self._record.error:
            self._add(f"{name}, then {self._record.error}", "fault", self._record.ended_ms)
        else:
            self._add(name, "queue", attempt.decided_ms)
        for leg in attempt.legs:
            self._add_leg(leg)

    def _add_leg(self, leg: LegRecord) -> None:
        record, backend = self._record, leg.backend
        tokens_ms = [
            ms for ms in self._tokens_ms if leg.dispatched_ms <= ms <= leg.ended_ms + _ROUNDING_MS
        ]
        self._attribute("transfer" if leg.stage == "decode" else "prefill", None, backend)
        if tokens_ms and leg.stage != "prefill":
            self._add_first_token(leg, min(tokens_ms))
            self._due_to, self._broken = ("decode", None, backend), None
            self._add(f"decode on {backend}", "decode", max(tokens_ms))
            self._has_streamed = True
            if leg.error and leg not in record.attempts[-1].legs:
                self._due_to = self._broken = "retry", leg.error, backend
                self._add(f"break on {backend}: {leg.error}", "fault", leg.ended_ms)
            elif leg.error:
                self._add(f"no token from {backend}, then {leg.error}", "fault", leg.ended_ms)
            elif self._is_running:
                self._add_if_long(
                    f"waiting for the next token from {backend}", "decode", leg.ended_ms
                )
            else:
                self._add_if_long(f"end of the reply from {backend}", "decode", leg.ended_ms)
        elif leg.error:
            if leg not in record.attempts[-1].legs:
                self._attribute("retry", leg.error, backend)
            elif not record.streamed:
                self._attribute("reply", None, backend)
            self._add(f"waiting for {backend}, then {leg.error}", "fault", leg.ended_ms)
        elif leg.stage == "prefill":
            self._add(f"prefill on {backend}", "prefill", leg.ended_ms)
        elif self._is_running and record.streamed:
            which = "next" if self._has_streamed else "first"
            self._add(f"waiting for the {which} token from {backend}", "prefill", leg.ended_ms)
        else:
            self._attribute("reply", None, backend)
            self._add(f"whole reply from {backend}", "decode", leg.ended_ms)

    def _add_first_token(self, leg: LegRecord, first_ms: float) -> None:
        record, backend = self._record, leg.backend
        if self._has_streamed:
            self._add(f"resuming on {backend}", "prefill", first_ms)
            return
        if leg.stage == "decode":
            admitted_ms = first_ms - (record.decode_admission_ms or 0)
            self._add(f"transfer to {backend}", "transfer", admitted_ms)
            self._add_if_long(f"admission to decode on {backend}", "queue", first_ms)
            return
        # The engine's own times are those of the last call.
        if leg in record.attempts[-1].legs and "queue" in record.engine_ms:
            queue_ms = record.engine_ms["queue"]
            prefill_ms = record.engine_ms.get("prefill", first_ms - leg.dispatched_ms - queue_ms)
            started_ms = first_ms - prefill_ms
            self._add_if_long(
                f"transport and intake on {backend}", "overhead", started_ms - queue_ms
            )
            self._add_if_long(f"queue inside {backend}", "queue", started_ms)
        self._add(f"prefill on {backend}", "prefill", first_ms)


def _tokens_ms(record: Record) -> list[float]:
    """The times of the first and last tokens, or of every token if the stream was resumed."""
    if record.ttft_ms is None or record.last_token_ms is None:
        return []
    if record.attempts and record.ttft_ms < record.attempts[-1].queued_ms:
        return list(accumulate((us / 1000 for us in record.gaps_us), initial=record.ttft_ms))
    return [record.ttft_ms, record.last_token_ms]


def counted_span_ms(record: Record, target: TargetName) -> tuple[float, float]:
    """The start and the end of the time that counts toward a target."""
    first_ms = record.ended_ms if record.ttft_ms is None else record.ttft_ms
    return first_ms if target == "tpot" else 0.0, first_ms if target == "ttft" else record.ended_ms


def miss_of(record: Record, target: TargetName | None, is_running: bool = False) -> Miss:
    """Why a request missed that target. With no target, it is why it got no whole answer."""
    if target is None:
        legs = record.attempts[-1].legs if record.attempts else ()
        return Miss("answer", "error", record.error, legs[-1].backend if legs else None)
    start_ms, end_ms = counted_span_ms(record, target)
    if record.loop_lag_ms > record.ended_ms / 2:
        return Miss(target, "proxy")
    if target != "ttft" and record.client_wait_ms > (end_ms - start_ms) / 2:
        return Miss(target, "client")
    spent_ms: defaultdict[Miss, float] = defaultdict(float)
    for phase in Waterfall(record, is_running).phases:
        miss = Miss(target, phase.cause, phase.detail, phase.backend)
        spent_ms[miss] += max(0.0, min(phase.end_ms, end_ms) - max(phase.start_ms, start_ms))
    return max(spent_ms, key=spent_ms.__getitem__)
