"""The figures of a run, for all of its requests or for one class."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tokenlane.lab.closed_loop import ClosedLoop, Delivery
from tokenlane.lab.jobs import Job, ended_at_s
from tracing.judge import Grade, good_pct, grade_of, percentiles
from tracing.records import Brief
from tracing.timeline import Outcome

ALL = "all classes"


class Summary(NamedTuple):
    """The figures of a group of requests. A figure that no request defines is None."""

    requests: int
    good_pct: float | None
    good_tokens_pct: float | None
    """The share of prompt tokens in good requests. It shows if long requests are shed."""
    unserved: int
    cached_pct: float | None
    split_pct: float
    ttft_p50_ms: float | None
    ttft_p99_ms: float | None
    tpot_p50_ms: float | None
    tpot_p99_ms: float | None


def summarise(records: Sequence[Brief]) -> Summary:
    def token_share(part: Iterable[int | None], among: Iterable[Brief]) -> float | None:
        whole = sum(record.prompt_tokens or 0 for record in among)
        return 100 * sum(tokens or 0 for tokens in part) / whole if whole else None

    judged = [record for record in records if grade_of(record) is not Grade.CLIENT]
    with_cache = [record for record in records if record.cached_tokens is not None]
    return Summary(
        len(records),
        good_pct(records),
        token_share((record.prompt_tokens for record in judged if record.good), judged),
        sum(record.outcome is not Outcome.OK for record in records),
        token_share((record.cached_tokens for record in with_cache), with_cache),
        100 * sum(record.transfer_ms is not None for record in records) / len(records),
        *percentiles((record.ttft_ms for record in records), 50, 99),
        *percentiles((record.tpot_ms for record in records), 50, 99),
    )


def by_class(records: Sequence[Brief]) -> dict[str, list[Brief]]:
    """Groups the records: all of them first, and then each class if there are several."""
    return {ALL: list(records)} | _by("class_name", records)


def _by(field: str, records: Sequence[Brief], label: str = "") -> dict[str, list[Brief]]:
    """Groups the records by a field. It gives no groups if all have the same value."""
    groups = defaultdict(list)
    for record in records:
        groups[label + (getattr(record, field) or "none")].append(record)
    return dict(sorted(groups.items())) if len(groups) > 1 else {}


class RunSummary(NamedTuple):
    """The figures of a run, for all requests and for each class, tenant and model."""

    classes: dict[str, Summary]
    conversation_s: float | None
    """The mean time from first request to last answer, where turns wait for each other."""
    batch_s: float | None = None
    """The time to the last answer of the requests that were all sent at the start, unstreamed."""

    @property
    def good_pct(self) -> float:
        return self.classes[ALL].good_pct or 0.0

    @classmethod
    def of(cls, jobs: Sequence[Job], records: Sequence[Brief]) -> "RunSummary":
        opened_s: dict[int, float] = {}
        durations_s: dict[float, float] = {}
        for index, (job, record) in enumerate(zip(jobs, records, strict=False)):
            opened_s[index] = start_s = (
                record.arrived_s if job.follows is None else opened_s[job.follows]
            )
            if job.follows is not None:
                durations_s[start_s] = ended_at_s(record) - start_s
        mean_s = sum(durations_s.values()) / len(durations_s) if durations_s else None
        ends_s = [ended_at_s(r) for job, r in zip(jobs, records, strict=False) if job.opens_batch]
        groups = by_class(records)
        groups |= _by("tenant", records, "tenant ") | _by("model", records, "model ")
        summaries = {name: summarise(each) for name, each in groups.items()}
        if len(ends_s) == len(records) > 1:  # a batch has no latency target to be good by
            summaries = {
                name: each._replace(good_pct=None, good_tokens_pct=None)
                for name, each in summaries.items()
            }
        return cls(summaries, mean_s, max(ends_s) if len(ends_s) > 1 else None)


class ClosedLoopSummary(NamedTuple):
    """The figures of the turns that ended after the warm-up. Times count from the first try."""

    users: int
    turns_per_s: float
    good_pct: float
    cached_pct: float | None
    ttft_p50_s: float | None
    ttft_p90_s: float | None
    ttft_p99_s: float | None
    longest_wait_s: float | None
    """The longest wait of any turn, including those in the warm-up and after the end."""
    unserved: int
    """The number of tries that were refused or failed."""
    chat_good_pct: float | None

    @classmethod
    def of(cls, closed_loop: ClosedLoop, stopped_s: float = math.inf) -> "ClosedLoopSummary":
        start_s, end_s = closed_loop.users.warm_up_s, min(stopped_s, closed_loop.users.duration_s)
        turns = [turn for turn in closed_loop.turns if start_s < turn.ended_s <= end_s]
        served = [turn for turn in turns if turn.is_served]
        median_s, p90_s, p99_s = percentiles((turn.wait_s for turn in served), 50, 90, 99)
        num_given_up = sum(not each.is_served for each in (*closed_loop.turns, *closed_loop.chats))
        return cls(
            closed_loop.users.count,
            len(served) / (end_s - start_s) if served else 0.0,
            _good_pct(turns) or 0.0,
            summarise([turn.record for turn in served]).cached_pct if served else None,
            median_s,
            p90_s,
            p99_s,
            max((turn.wait_s for turn in closed_loop.turns), default=None),
            closed_loop.num_retries + num_given_up,
            _good_pct([chat for chat in closed_loop.chats if chat.first_sent_s > start_s]),
        )


def _good_pct(deliveries: Sequence[Delivery]) -> float | None:
    return good_pct(each.as_judged() for each in deliveries)


AnySummary = RunSummary | ClosedLoopSummary
