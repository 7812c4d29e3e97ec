"""Counts requests and tokens by tenant and model, under a bounded number of names."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily

from tracing.judge import Grade, Tokens
from tracing.records import Brief
from tracing.timeline import Outcome

NONE, OTHER = "(none)", "(other)"
MAX_UNKNOWN_NAMES = 50
# Even served models can come and go without end, as adapters do.
_MAX_NAMES = 1000
_MAX_NAME_LENGTH = 200


class LabelValues:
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
class UsageTotals:
    requests: dict[Grade, int] = field(default_factory=lambda: dict.fromkeys(Grade, 0))
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    estimated_prompt_tokens: int = 0
    """The estimated prompt tokens of the requests whose backend gave no usage."""
    estimated_output_tokens: int = 0
    hosted_requests: int = 0
    """The part of all the above that went to a hosted API, with its tokens."""
    hosted_prompt_tokens: int = 0
    hosted_output_tokens: int = 0


class UsageMeter:
    def __init__(self) -> None:
        self.tenants, self.models = LabelValues(), LabelValues()
        self.totals: defaultdict[tuple[str, str], UsageTotals] = defaultdict(UsageTotals)
        """The totals by tenant and model, since the process started."""

    def add(self, record: Brief, grade: Grade, tokens: Tokens) -> None:
        is_whole = record.outcome is Outcome.OK
        tenant = self.tenants.label(record.tenant, is_whole)
        totals = self.totals[tenant, self.models.label(record.model, is_whole)]
        totals.requests[grade] += 1
        totals.cached_tokens += tokens.cached
        if record.hosted:
            totals.hosted_requests += 1
            totals.hosted_prompt_tokens += tokens.prompt
            totals.hosted_output_tokens += tokens.output
        if record.tokens_estimated:
            totals.estimated_prompt_tokens += tokens.prompt
            totals.estimated_output_tokens += tokens.output
        else:
            totals.prompt_tokens += tokens.prompt
            totals.output_tokens += tokens.output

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
        hosted_requests = CounterMetricFamily(
            "tokenlane_hosted_requests",
            "Requests that ended on a hosted API, by tenant and model",
            labels=("tenant", "model"),
        )
        hosted_tokens = CounterMetricFamily(
            "tokenlane_hosted_tokens",
            "Tokens that a hosted API served, by tenant and model",
            labels=("tenant", "model", "kind"),
        )
        for names, totals in self.totals.items():
            if totals.hosted_requests:
                hosted_requests.add_metric(names, totals.hosted_requests)
                hosted_tokens.add_metric((*names, "prompt"), totals.hosted_prompt_tokens)
                hosted_tokens.add_metric((*names, "output"), totals.hosted_output_tokens)
            for result, count in reversed(totals.requests.items()):
                requests.add_metric((*names, result.value), count)
            tokens.add_metric((*names, "prompt", "usage"), totals.prompt_tokens)
            tokens.add_metric((*names, "cached", "usage"), totals.cached_tokens)
            tokens.add_metric((*names, "output", "usage"), totals.output_tokens)
            tokens.add_metric((*names, "prompt", "estimate"), totals.estimated_prompt_tokens)
            tokens.add_metric((*names, "output", "estimate"), totals.estimated_output_tokens)
        yield from (requests, tokens, hosted_requests, hosted_tokens)


def for_strangers(metric: Metric, public_name: Callable[[str], str]) -> Metric:
    """The metric for a reader who may not know tenants' names or backends' addresses."""
    if not metric.samples or metric.samples[0].labels.keys().isdisjoint(("tenant", "backend")):
        return metric
    sums: defaultdict[tuple[str, tuple[tuple[str, str], ...]], float] = defaultdict(float)
    for sample in metric.samples:
        labels = tuple(
            (name, public_name(value) if name == "backend" else value)
            for name, value in sample.labels.items()
            if name != "tenant"
        )
        sums[sample.name, labels] += sample.value
    summed = Metric(metric.name, metric.documentation, metric.type)
    for (name, labels), value in sums.items():
        summed.add_sample(name, dict(labels), value)
    return summed
