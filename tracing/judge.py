"""The one judge of a record: whether it was good, what it missed, and the tokens that it used.

The metrics, the dashboard, `report`, `compare`, `bench` and `simulate` all ask here.
"""

import math
from collections.abc import Iterable, Sequence
from enum import StrEnum
from typing import Literal, NamedTuple

from msgspec import Struct

from tracing.records import Brief
from tracing.timeline import Outcome

# A stream may fall this far behind its TPOT target and still catch up.
_DECODE_GRACE_MS = 1000
# A reply that is not streamed shows no progress, so it is allowed this many expected answers.
_EXPECTED_ANSWERS = 2
_REFUSING = (Outcome.BUSY, Outcome.NO_BACKEND, Outcome.SHUTDOWN)

TargetName = Literal["ttft", "tpot", "total"]


class Grade(StrEnum):
    GOOD = "good"
    SLOW = "slow"
    """It was served late, or its client left when it was already late."""
    REFUSED = "refused"
    """The proxy itself answered 429 or 503."""
    FAILED = "failed"
    """A backend or the proxy failed. A backend's own 429 or 503 is such a failure."""
    CLIENT = "client"
    """It was invalid, or its client left in time. The good share leaves it out."""


class Tokens(Struct, frozen=True):
    prompt: int = 0
    cached: int = 0
    output: int = 0


class TargetCheck(NamedTuple):
    name: TargetName
    ms: float | None
    target_ms: float | None


def grade_of(record: Brief) -> Grade:
    if record.good:
        return Grade.GOOD
    if (outcome := record.outcome) is Outcome.OK:
        return Grade.SLOW
    if outcome is Outcome.CLIENT_LEFT and record.attempts and overdue_target(record):
        return Grade.SLOW
    if outcome in (Outcome.CLIENT_ERROR, Outcome.CLIENT_LEFT, Outcome.CLIENT_STALLED):
        return Grade.CLIENT
    is_own = not (record.error or "").startswith("backend_") and not _was_sent(record)
    return Grade.REFUSED if outcome in _REFUSING and is_own else Grade.FAILED


def good_pct(records: Iterable[Brief]) -> float | None:
    """The good share, or None if no request counts toward it."""
    grades = [grade for grade in map(grade_of, records) if grade is not Grade.CLIENT]
    return 100 * grades.count(Grade.GOOD) / len(grades) if grades else None


def tokens_of(record: Brief) -> Tokens:
    """The tokens that it used. Work that its client abandoned counts, and a refusal costs none."""
    is_used = record.outcome is Outcome.OK or record.output_tokens
    if not (is_used or (record.outcome is Outcome.CLIENT_LEFT and _was_sent(record))):
        return Tokens()
    return Tokens(record.prompt_tokens or 0, record.cached_tokens or 0, record.output_tokens or 0)


def target_checks(record: Brief) -> list[TargetCheck]:
    """Each figure of a whole answer that has a target, with that target."""
    if not record.streamed:
        num_tokens = (record.output_tokens or 0) / record.num_choices
        return [TargetCheck("total", record.ended_ms, _whole_reply_target_ms(record, num_tokens))]
    return [
        TargetCheck("ttft", record.ttft_ms, record.ttft_target_ms),
        TargetCheck("tpot", record.tpot_ms, record.tpot_target_ms),
        TargetCheck("total", record.last_token_ms, record.total_target_ms),
    ]


def missed_target(record: Brief) -> TargetName | None:
    """The first target that a whole answer missed, if it missed one."""
    for name, ms, target_ms in target_checks(record):
        if ms is not None and target_ms is not None and ms > target_ms:
            return name
    return None


def overdue_target(record: Brief) -> TargetName | None:
    """The target that an unfinished answer has run past, if there is one."""
    age_ms, expected_tokens = record.ended_ms, record.expected_output_tokens
    if not record.streamed:
        if record.generates and expected_tokens is None and record.total_target_ms is None:
            return None
        num_tokens = min(_EXPECTED_ANSWERS * (expected_tokens or 0), record.max_tokens or math.inf)
        return (
            "total" if age_ms > (_whole_reply_target_ms(record, num_tokens) or math.inf) else None
        )
    if (age_ms if record.ttft_ms is None else record.ttft_ms) > (record.ttft_target_ms or math.inf):
        return "ttft"
    if record.ttft_ms is not None and record.tpot_target_ms is not None:
        # An event can hold several tokens, so few events alone do not prove a slow stream.
        is_silent = age_ms - (record.last_token_ms or 0) > _DECODE_GRACE_MS
        num_events = 1 + record.num_gaps / record.num_choices
        allowed_ms = (
            max(0 if is_silent else expected_tokens or 0, num_events) * record.tpot_target_ms
        )
        if age_ms - record.ttft_ms - _DECODE_GRACE_MS > allowed_ms:
            return "tpot"
    return "total" if age_ms > (record.total_target_ms or math.inf) else None


def percentiles(values: Iterable[float | None], *ranks: float) -> Sequence[float | None]:
    """For each rank, the least value that this share of the defined values does not exceed."""
    ordered = sorted([value for value in values if value is not None])
    return [ordered[place_of_rank(len(ordered), rank)] if ordered else None for rank in ranks]


def place_of_rank(num_values: int, rank: float) -> int:
    return max(0, math.ceil(num_values * rank / 100) - 1)


def _whole_reply_target_ms(record: Brief, num_tokens: float) -> float | None:
    if record.total_target_ms is not None:
        return record.total_target_ms
    if num_tokens <= 1:
        return record.ttft_target_ms
    if record.ttft_target_ms is None or record.tpot_target_ms is None:
        return None
    return record.ttft_target_ms + (num_tokens - 1) * record.tpot_target_ms


def _was_sent(record: Brief) -> bool:
    return bool(record.attempts and record.attempts[-1].legs)
