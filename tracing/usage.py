"""Counts requests and tokens by tenant and model, under a bounded number of names."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily

from tracing.misses import Result
from tracing.timeline import Outcome, Timeline

NONE, OTHER = "(none)", "(other)"
MAX_UNKNOWN_NAMES = 50
# Even served models can come and go without end, as adapters do.
_MAX_NAMES = 1000
_MAX_NAME_LENGTH = 200


class Names:
    """The label values of one kind. Known names get their own, and so do the first few others."""

    def __init__(self) -> None:
        self.is_known: Callable[[str], bool] = lambda name: False
        self._labels: dict[str | None, str] = {None: NONE}
        self._num_unknown = 0

    def label(self, name: str | None, was_served: bool) -> str:
        """The label for a name.

        An unknown one needs a served request, so typos use up no labels.
        """
        if label := self._labels.get(name):
            return label
        if not name or len(name) > _MAX_NAME_LENGTH or len(self._labels) > _MAX_NAMES:
            return OTHER
        if not self.is_known(name):
            if not was_served or self._num_unknown >= MAX_UNKNOWN_NAMES:
                return OTHER
            self._num_unknown += 1
        return self._labels.setdefault(name, name)


@dataclass(slots=True)
class Totals:
    requests: dict[Result, int] = field(default_factory=lambda: dict.fromkeys(Result, 0))
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    estimated_prompt_tokens: int = 0
    """The estimated prompt tokens of the requests whose backend gave no usage."""
    estimated_output_tokens: int = 0


class Usage:
    def __init__(self) -> None:
        self.tenants, self.models = Names(), Names()
        self.totals: defaultdict[tuple[str, str], Totals] = defaultdict(Totals)
        """The totals by tenant and model, since the process started."""

    def add(self, timeline: Timeline, result: Result) -> None:
        is_whole, answer = timeline.outcome is Outcome.OK, timeline.answer
        tenant = self.tenants.label(timeline.tenant, is_whole)
        totals = self.totals[tenant, self.models.label(timeline.model, is_whole)]
        totals.requests[result] += 1
        # Work that the client abandoned was still done, while a refusal cost nothing.
        was_abandoned = timeline.outcome is Outcome.CLIENT_LEFT and timeline.last_call
        if timeline.operation is None or not (is_whole or answer.token_times or was_abandoned):
            return
        if answer.prompt_tokens is None:
            totals.estimated_prompt_tokens += timeline.estimated_prompt_tokens or 0
        else:
            totals.prompt_tokens += answer.prompt_tokens
            totals.cached_tokens += timeline.cached_tokens or 0
        if answer.output_tokens is None:
            totals.estimated_output_tokens += answer.num_events
        else:
            totals.output_tokens += answer.output_tokens

    def collect(self) -> Iterator[Metric]:
        requests = CounterMetricFamily(
            "tokenlane_usage_requests",
            "Requests that have ended, by tenant and model",
            labels=("tenant", "model", "result"),
        )
        tokens = CounterMetricFamily(
            "tokenlane_usage_tokens",
            "Tokens by tenant and model, from the backend's usage or else from an estimate",
            labels=("tenant", "model", "kind", "source"),
        )
        for names, totals in self.totals.items():
            for result, count in totals.requests.items():
                requests.add_metric((*names, result.value), count)
            tokens.add_metric((*names, "prompt", "usage"), totals.prompt_tokens)
            tokens.add_metric((*names, "cached", "usage"), totals.cached_tokens)
            tokens.add_metric((*names, "output", "usage"), totals.output_tokens)
            tokens.add_metric((*names, "prompt", "estimate"), totals.estimated_prompt_tokens)
            tokens.add_metric((*names, "output", "estimate"), totals.estimated_output_tokens)
        yield from (requests, tokens)


def without_tenants(metric: Metric) -> Metric:
    """The metric summed over tenants, for a reader who may not know their names."""
    if not (metric.samples and "tenant" in metric.samples[0].labels):
        return metric
    sums: defaultdict[tuple[str, frozenset[tuple[str, str]]], float] = defaultdict(float)
    for sample in metric.samples:
        labels = frozenset(each for each in sample.labels.items() if each[0] != "tenant")
        sums[sample.name, labels] += sample.value
    summed = Metric(metric.name, metric.documentation, metric.type)
    for (name, labels), value in sums.items():
        summed.add_sample(name, dict(labels), value)
    return summed
