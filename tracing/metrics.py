"""Prometheus figures of ended requests, by class and backend."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from itertools import accumulate

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily

from tracing.judge import Grade, Tokens
from tracing.records import Record

_NONE = "none"
# Long enough for its last figures to be scraped.
_KEPT_AFTER_REMOVAL_S = 600.0
WAIT_BOUNDS_S = (0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)
_TPOT_BOUNDS_S = (0.002, 0.005, 0.01, 0.015, 0.02, 0.03, 0.04, 0.05, 0.075, 0.1, 0.2, 0.5, 1, 3, 10)

Labels = tuple[str, ...]
# The places of the two labels that every series has.
_CLASS, _BACKEND = 0, 1


class _Counter:
    def __init__(self, name: str, description: str, *more_labels: str) -> None:
        self._family = name, description
        self._labels = ("class", "backend", *more_labels)
        self.values: defaultdict[Labels, float] = defaultdict(float)

    def collect(self) -> Metric:
        family = CounterMetricFamily(*self._family, labels=self._labels)
        for labels, value in self.values.items():
            family.add_metric(labels, value)
        return family

    def forget(self, place: int, names: Collection[str]) -> None:
        for labels in [labels for labels in self.values if labels[place] in names]:
            del self.values[labels]


class _Histogram:
    """A histogram that can take all of an answer's gaps in one call, unlike prometheus_client's."""

    def __init__(self, name: str, description: str, bounds_s: Sequence[float]) -> None:
        self._family = name, description
        self._bounds_s = bounds_s
        self._counts: defaultdict[Labels, list[int]] = defaultdict(
            lambda: [0] * (len(bounds_s) + 1)
        )
        self._sums_s: defaultdict[Labels, float] = defaultdict(float)

    def observe_ms(self, labels: Labels, value_ms: float | None) -> None:
        if value_ms is not None:
            self._counts[labels][bisect_left(self._bounds_s, value_ms / 1000)] += 1
            self._sums_s[labels] += value_ms / 1000

    def observe_many_us(self, labels: Labels, values_us: list[int]) -> None:
        if not values_us:
            return
        ordered_us, counts, num_below = sorted(values_us), self._counts[labels], 0
        for bucket, bound_s in enumerate(self._bounds_s):
            num_within = bisect_right(ordered_us, round(bound_s * 1e6), num_below)
            counts[bucket] += num_within - num_below
            num_below = num_within
        counts[-1] += len(ordered_us) - num_below
        self._sums_s[labels] += sum(ordered_us) / 1e6

    def collect(self) -> Metric:
        family = HistogramMetricFamily(*self._family, labels=("class", "backend"))
        bounds = [*(str(float(bound_s)) for bound_s in self._bounds_s), "+Inf"]
        for labels, counts in self._counts.items():
            buckets = list(zip(bounds, accumulate(counts), strict=True))
            family.add_metric(labels, buckets, self._sums_s[labels])
        return family

    def forget(self, place: int, names: Collection[str]) -> None:
        for labels in [labels for labels in self._counts if labels[place] in names]:
            del self._counts[labels], self._sums_s[labels]


class RequestMetrics:
    """The metrics of ended requests. Labels come from the config, so no client can add a series."""

    def __init__(self) -> None:
        self._requests = _Counter(
            "tokenlane_requests", "Requests that have ended", "route", "outcome"
        )
        self._good = _Counter(
            "tokenlane_good_requests", "Requests served whole and within their targets", "route"
        )
        self._judged = _Counter(
            "tokenlane_judged_requests", "Requests that count toward the good share", "route"
        )
        self._retries = _Counter("tokenlane_retries", "Failed attempts that were retried", "error")
        self._breaks = _Counter(
            "tokenlane_breaks", "Streams that broke off and were queued to be resumed", "cause"
        )
        self._not_resumed = _Counter(
            "tokenlane_not_resumed", "Streams that broke off and could not be resumed", "reason"
        )
        self._prompt = _Counter(
            "tokenlane_prompt_tokens", "Prompt tokens, from usage or else estimated"
        )
        self._output = _Counter(
            "tokenlane_output_tokens", "Output tokens, from usage or else from counting events"
        )
        self._predicted = _Counter(
            "tokenlane_predicted_cached_tokens",
            "Prompt tokens that the prefix index took as cached",
        )
        self._cached = _Counter(
            "tokenlane_cached_tokens", "Prompt tokens that usage gave as cached"
        )
        self._client_wait = _Counter(
            "tokenlane_client_wait_seconds", "Time spent waiting for clients that read slowly"
        )
        self._queue = _Histogram(
            "tokenlane_queue_seconds", "Time from arrival to dispatch", WAIT_BOUNDS_S
        )
        self._ttft = _Histogram(
            "tokenlane_ttft_seconds", "Time from arrival to the first token", WAIT_BOUNDS_S
        )
        self._tpot = _Histogram(
            "tokenlane_tpot_seconds", "Mean time per output token of a request", _TPOT_BOUNDS_S
        )
        self._gaps = _Histogram(
            "tokenlane_gap_seconds", "Time between two output events", _TPOT_BOUNDS_S
        )
        self._ttft_error = _Histogram(
            "tokenlane_ttft_error_seconds",
            "Difference between predicted and observed TTFT",
            WAIT_BOUNDS_S,
        )
        self._last_token = _Histogram(
            "tokenlane_last_token_seconds", "Time from arrival to the last token", WAIT_BOUNDS_S
        )
        self._split_prefill = _Histogram(
            "tokenlane_split_prefill_seconds",
            "Time that a disaggregated request spent on its prefill backend",
            WAIT_BOUNDS_S,
        )
        self._transfer = _Histogram(
            "tokenlane_transfer_seconds",
            "Time to transfer a disaggregated request's KV blocks",
            WAIT_BOUNDS_S,
        )
        self._decode_admission = _Histogram(
            "tokenlane_decode_admission_seconds",
            "Time from the end of a transfer to the first token",
            WAIT_BOUNDS_S,
        )
        self._families = list(vars(self).values())
        self._used_at: dict[str, float] = {}

    def keep_only(self, backends: Collection[str], now: float) -> None:
        """Drops the series of backends that are long gone, or pods would add them without end."""
        unused = (name for name, at in self._used_at.items() if now - at > _KEPT_AFTER_REMOVAL_S)
        if gone := set(unused).difference(backends):
            for family in self._families:
                family.forget(_BACKEND, gone)
            self._used_at = {name: at for name, at in self._used_at.items() if name not in gone}

    def keep_only_classes(self, classes: Collection[str]) -> None:
        """Drops the series of classes that the config no longer has."""
        if gone := {labels[_CLASS] for labels in self._requests.values} - {*classes, _NONE}:
            for family in self._families:
                family.forget(_CLASS, gone)

    def add(self, record: Record, grade: Grade, tokens: Tokens, now: float) -> None:
        class_name, legs = (
            record.class_name or _NONE,
            record.attempts[-1].legs if record.attempts else (),
        )
        labels = prompt_labels = class_name, legs[-1].backend if legs else _NONE
        self._requests.values[*labels, record.route, record.outcome] += 1
        self._good.values[*labels, record.route] += record.good
        self._judged.values[*labels, record.route] += grade is not Grade.CLIENT
        for attempt in record.attempts:
            for leg in attempt.legs:
                self._used_at[leg.backend] = now
            if attempt.legs and attempt is not record.attempts[-1]:
                self._retries.values[class_name, leg.backend, leg.error or _NONE] += 1
        for broken in record.breaks:
            self._breaks.values[class_name, broken.backend, broken.cause] += 1
        if record.not_resumed:
            self._not_resumed.values[*labels, record.not_resumed] += 1
        if len(legs) > 1:
            prompt_labels = class_name, legs[0].backend
            self._split_prefill.observe_ms(prompt_labels, legs[0].ended_ms - legs[0].dispatched_ms)
            self._transfer.observe_ms(labels, record.transfer_ms)
            self._decode_admission.observe_ms(labels, record.decode_admission_ms)
        self._prompt.values[prompt_labels] += tokens.prompt
        self._cached.values[prompt_labels] += tokens.cached
        self._output.values[labels] += tokens.output
        self._client_wait.values[labels] += record.client_wait_ms / 1000
        self._queue.observe_ms(labels, record.queue_ms)
        self._ttft.observe_ms(labels, record.ttft_ms)
        self._last_token.observe_ms(labels, record.last_token_ms)
        if legs and tokens.prompt:
            self._predicted.values[prompt_labels] += legs[0].predicted_cached_tokens
            if record.ttft_ms is not None and legs[-1].predicted_ttft_ms is not None:
                self._ttft_error.observe_ms(
                    labels, abs(record.ttft_ms - legs[-1].predicted_ttft_ms)
                )
        if record.tpot_ms is not None:
            self._tpot.observe_ms(labels, record.tpot_ms)
            self._gaps.observe_many_us(labels, record.gaps_us)

    def collect(self) -> Iterator[Metric]:
        return (family.collect() for family in self._families)
