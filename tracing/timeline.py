"""What happened to one request, and when. Times are seconds on one monotonic clock."""

import math
from array import array
from collections.abc import Callable, Sequence
from enum import StrEnum
from typing import NamedTuple

from msgspec import Struct, field
from msgspec.structs import replace

Interval = tuple[float, float]
Prefix = Callable[[], tuple[list[int], list[int]]]
"""Gives the hashes of a prompt's pieces, and their tokens. Only a record file needs them."""
GENERATING = ("chat", "text_completion")
"""The operations that make output tokens."""
_ABORTS = frozenset({"abort", "cancelled", "error", "failed"})


class Outcome(StrEnum):
    OK = "ok"
    CLIENT_ERROR = "client_error"
    CLIENT_LEFT = "client_left"
    CLIENT_STALLED = "client_stalled"
    BUSY = "busy"
    NO_BACKEND = "no_backend"
    BACKEND_ERROR = "backend_error"
    TIMEOUT = "timeout"
    SHUTDOWN = "shutdown"
    PROXY_ERROR = "proxy_error"


class Answer(Struct):
    """What was seen of a reply, apart from its text."""

    token_times: dict[int, "array[float]"] = {}
    """When each output event arrived, by choice."""
    id: str | None = None
    model: str | None = None
    fingerprint: str | None = None
    """Its `system_fingerprint`, in which vLLM gives its version."""
    finish_reasons: list[str] = []
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    output_tokens: int | None = None
    reasoning_tokens: int | None = None
    engine_ms: dict[str, float] = {}
    """The engine's own queue, transfer, prefill and decode times, where it gives them."""

    def note_token(self, choice: int, now: float) -> None:
        try:
            self.token_times[choice].append(now)
        except KeyError:
            self.token_times[choice] = array("d", [now])

    @property
    def is_aborted(self) -> bool:
        """Whether the engine gave up on it, although the reply has a proper ending."""
        return not _ABORTS.isdisjoint(self.finish_reasons)

    @property
    def num_events(self) -> int:
        return sum(map(len, self.token_times.values()))

    @property
    def num_tokens(self) -> int | None:
        """The output tokens: from usage if there is any, since an event can hold several."""
        return (self.num_events or None) if self.output_tokens is None else self.output_tokens


class UpstreamCall(Struct):
    """One call to one backend on behalf of a request."""

    backend: str
    reason: str
    dispatched_at: float
    stage: str = "whole"
    """It is `prefill` or `decode` for the two calls of a disaggregated request."""
    rank: int | None = None
    """The data-parallel rank, if the backend has several."""
    host: str = ""
    port: int = 0
    is_hosted: bool = False
    public_name: str = ""
    """The backend's name in the reply's headers."""
    ended_at: float = 0.0
    error: str | None = None
    predicted_cached_tokens: int = 0
    predicted_ttft_ms: float | None = None
    reply: Answer | None = None
    """The reply to a prefill call, which the client never sees."""


class HandoverTimes(NamedTuple):
    """The time from the end of a disaggregated request's prefill to its first token."""

    transfer_ms: float
    admission_ms: float | None
    """The time after the transfer. It is known only if the engine times its transfers."""


class Attempt(Struct):
    """One wait in the queue, and the upstream calls that followed it."""

    queued_at: float
    decided_at: float = math.inf
    held_by: str | None = None
    hold_reason: str | None = None
    calls: list[UpstreamCall] = []


class Break(NamedTuple):
    """The moment when a backend stopped streaming an answer, which was then to be resumed."""

    at: float
    backend: str
    cause: str
    """The code of the error."""
    num_events: int
    """The output events before it, from all backends."""
    attempt_index: int
    answer: Answer
    """What was seen of that backend's part."""


class Timeline(Struct, kw_only=True):
    request_id: str
    method: str
    route: str
    operation: str | None
    arrived_at: float
    arrived_unix_ns: int
    upload_s: float = 0.0
    tokenize_s: float = 0.0
    """The time taken to get its token ids. Like the upload, it counts as time in the queue."""
    ended_at: float = 0.0

    model: str | None = None
    alias: str | None = None
    """The public name that the client asked for, if `model` is one of that name's."""
    streamed: bool = False
    max_tokens: int | None = None
    num_choices: int = 1
    tenant: str | None = None
    class_name: str | None = None
    session: str | None = None
    turn: int | None = None
    room_wait_ms: float = 0.0
    """The part of its time in the queue that it waited for cache room."""
    estimated_prompt_tokens: int | None = None
    expected_output_tokens: int | None = None
    prefix: Prefix = lambda: ([], [])
    ttft_target_ms: float | None = None
    tpot_target_ms: float | None = None
    total_target_ms: float | None = None

    attempts: list[Attempt] = []
    answer: Answer = field(default_factory=Answer)
    breaks: list[Break] = []
    not_resumed: str | None = None
    """Why a stream that broke off was not carried on, if resuming is enabled."""
    client_waits: list[Interval] = []
    """When the backend went unread because the client was not keeping up."""
    loop_lags: list[Interval] = []
    """When the proxy's own event loop ran late."""
    neighbours: list[Sequence[float]] = []
    """The event times of a few streams on the same backend."""

    outcome: Outcome = Outcome.OK
    status: int | None = None
    error: str | None = None

    def whole_answer(self) -> Answer:
        """The answer so far, with the parts that several backends gave joined."""
        if not self.breaks:
            return self.answer
        parts = [*(each.answer for each in self.breaks), self.answer]
        times = array("d", [at for part in parts for at in part.token_times.get(0, ())])
        token_times = {0: times} if times else {}
        return replace(self.answer, token_times=token_times, id=parts[0].id, model=parts[0].model)

    @property
    def last_call(self) -> UpstreamCall | None:
        """The call that gave the answer, or None if the request ended in the queue."""
        return self.attempts[-1].calls[-1] if self.attempts and self.attempts[-1].calls else None

    @property
    def prefill_call(self) -> UpstreamCall | None:
        """The prefill call of the last attempt, if that was disaggregated."""
        calls = self.attempts[-1].calls if self.attempts else ()
        return calls[0] if calls and calls[0].stage == "prefill" else None

    def handover(self) -> HandoverTimes | None:
        call, engine_ms = self.last_call, self.answer.engine_ms
        if call is None or call.stage != "decode":
            return None
        if times := self.answer.token_times.get(0):
            whole_ms = (times[0] - call.dispatched_at) * 1000
        elif "queue" in engine_ms:
            whole_ms = engine_ms["queue"] + engine_ms.get("prefill", 0)
        else:
            return None
        if (transfer_ms := engine_ms.get("transfer")) is None:
            return HandoverTimes(whole_ms, None)
        return HandoverTimes(min(transfer_ms, whole_ms), max(0, whole_ms - transfer_ms))

    def queue_ms_at(self, now: float) -> float:
        """The time in the queue so far. The wait of a resumption is part of a gap instead."""
        attempts, total_s = self.attempts, 0.0
        for each in attempts[: self.breaks[0].attempt_index + 1] if self.breaks else attempts:
            total_s += min(each.decided_at, now) - each.queued_at
        return total_s * 1000


def total_ms(intervals: list[Interval]) -> float:
    return sum([end - start for start, end in intervals]) * 1000 if intervals else 0.0


def clip(intervals: list[Interval], start: float, end: float) -> list[Interval]:
    return [(max(a, start), min(b, end)) for a, b in intervals if a < end and b > start]
