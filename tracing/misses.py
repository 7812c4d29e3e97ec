"""Says which target a request missed, or is missing, and where most of that time went.

It also reads requests that are still running, so it uses none of a timeline's cached figures.
"""

from array import array
from enum import StrEnum
from typing import NamedTuple

from tracing.timeline import Outcome, Timeline, clip, total_ms

# A stream may fall this far behind its TPOT target and still catch up.
_DECODE_GRACE_S = 1.0
# A reply that is not streamed shows no progress, so it is allowed this many expected answers.
_EXPECTED_ANSWERS = 2


class Result(StrEnum):
    GOOD = "good"
    SLOW = "slow"
    REFUSED = "refused"
    FAILED = "failed"
    CLIENT = "client"
    """The client left or sent a bad request, which counts neither for nor against a target."""


_RESULTS = {
    Outcome.OK: Result.SLOW,
    Outcome.BUSY: Result.REFUSED,
    Outcome.NO_BACKEND: Result.REFUSED,
    Outcome.CLIENT_ERROR: Result.CLIENT,
    Outcome.CLIENT_LEFT: Result.CLIENT,
    Outcome.CLIENT_STALLED: Result.CLIENT,
}


class Miss(NamedTuple):
    target: str
    """`ttft`, `tpot` or `total`, or `answer` for a request that was not served whole."""
    cause: str
    """`error`, or the longest of `queue`, `retry`, `prefill`, `transfer`, `decode`, `reply`,
    `proxy` and `client`."""
    detail: str | None = None
    """The error's code, or what held the request in the queue."""
    backend: str | None = None


def result_of(outcome: Outcome, is_good: bool) -> Result:
    return Result.GOOD if is_good else _RESULTS.get(outcome, Result.FAILED)


def miss_of(timeline: Timeline) -> Miss:
    """Why an ended request was not good."""
    if timeline.outcome is not Outcome.OK:
        call = timeline.last_call
        return Miss("answer", "error", timeline.error, call.backend if call else None)
    if _exceeds(timeline.ttft_ms, timeline.ttft_target_ms):
        target = "ttft"
    else:
        target = "tpot" if _exceeds(timeline.tpot_ms, timeline.tpot_target_ms) else "total"
    return explain(timeline, target, timeline.ended_at)


def overdue_target(timeline: Timeline, now: float) -> str | None:
    """The target that a request which is not yet complete has run past, if there is one."""
    age_ms = (now - timeline.arrived_at) * 1000
    if not timeline.streamed:
        return "total" if _exceeds(age_ms, _whole_reply_allowance_ms(timeline)) else None
    choices = token_times(timeline).values()
    first_at = min([times[0] for times in choices], default=now)
    if _exceeds((first_at - timeline.arrived_at) * 1000, timeline.ttft_target_ms):
        return "ttft"
    if choices and timeline.tpot_target_ms is not None:
        # An event can hold several tokens, so few events alone do not prove a slow stream.
        is_silent = now - last_output_at(timeline) > _DECODE_GRACE_S
        expected = 0 if is_silent else timeline.expected_output_tokens or 0
        allowed_ms = max(expected, *map(len, choices)) * timeline.tpot_target_ms
        if (now - first_at - _DECODE_GRACE_S) * 1000 > allowed_ms:
            return "tpot"
    return "total" if _exceeds(age_ms, timeline.total_target_ms) else None


def token_times(timeline: Timeline) -> dict[int, "array[float]"]:
    """The times of a request's output events, including those before a break."""
    if timeline.ended_at or not timeline.breaks:
        return timeline.answer.token_times
    times = array("d")
    for part in (*(each.answer for each in timeline.breaks), timeline.answer):
        times.extend(part.token_times.get(0, ()))
    return {0: times} if times else {}


def last_output_at(timeline: Timeline) -> float:
    """When its last token came, or 0 if none has."""
    return max([times[-1] for times in token_times(timeline).values()], default=0.0)


def explain(timeline: Timeline, target: str, now: float) -> Miss:
    """Blames the longest phase among those that count toward the target."""
    choices = token_times(timeline)
    first_at = min([times[0] for times in choices.values()], default=now)
    start = first_at if target == "tpot" else timeline.arrived_at
    end = first_at if target == "ttft" else now
    if total_ms(clip(timeline.loop_lags, start, end)) / 1000 > (end - start) / 2:
        return Miss(target, "proxy")
    client_s = total_ms(clip(timeline.client_waits, start, end)) / 1000
    phases = [] if target == "tpot" else _phases_before(timeline, first_at)
    if target != "ttft":
        call, decode_s = timeline.last_call, end - first_at - client_s
        for broken in timeline.breaks:
            if broken.num_events:
                before, after, *_ = *choices[0][broken.num_events - 1 : broken.num_events + 1], end
                phases.append((after - before, "retry", broken.cause, broken.backend))
                decode_s -= after - before
        phases.append((decode_s, "decode", None, call.backend if call else None))
    phases.append((client_s, "client", None, None))
    return Miss(target, *max(phases, key=lambda phase: phase[0])[1:])


def _phases_before(
    timeline: Timeline, end: float
) -> list[tuple[float, str, str | None, str | None]]:
    """The length, cause, detail and backend of each phase up to the first token."""
    phases: list[tuple[float, str, str | None, str | None]] = [
        (timeline.upload_s, "client", None, None)
    ]
    for attempt in timeline.attempts:
        queued_at = max(attempt.queued_at, timeline.arrived_at + timeline.upload_s)
        queue_s = min(attempt.decided_at, end) - queued_at
        held_by = "cache_room" if timeline.room_wait_ms / 1000 > queue_s / 2 else attempt.held_by
        phases.append((queue_s, "queue", held_by, None))
        for call in attempt.calls:
            error = call.error if call.ended_at <= end else None
            if error:
                cause = "retry"
            elif call.stage != "prefill" and not timeline.streamed:
                cause = "reply"
            else:
                cause = "transfer" if call.stage == "decode" else "prefill"
            length_s = min(call.ended_at or end, end) - call.dispatched_at
            phases.append((length_s, cause, error, call.backend))
    return phases


def _whole_reply_allowance_ms(timeline: Timeline) -> float | None:
    if timeline.total_target_ms is not None:
        return timeline.total_target_ms
    if timeline.operation in (None, "embeddings"):
        return timeline.ttft_target_ms
    if timeline.ttft_target_ms is None or timeline.tpot_target_ms is None:
        return None
    num_tokens = _EXPECTED_ANSWERS * (timeline.expected_output_tokens or 0)
    num_tokens = min(num_tokens, timeline.max_tokens or num_tokens)
    return timeline.ttft_target_ms + num_tokens * timeline.tpot_target_ms


def _exceeds(figure_ms: float | None, target_ms: float | None) -> bool:
    return figure_ms is not None and target_ms is not None and figure_ms > target_ms
