"""Decides which traces are exported, as OpenTelemetry's built-in samplers do."""

import contextlib
from typing import NamedTuple

from opentelemetry.trace import SpanContext

from tracing.environment import read_choice, read_text, warn_of
from tracing.settings import TracingSettings

_KINDS = ("always_on", "always_off", "traceidratio")
_PARENT_BASED = "parentbased_"


class Sampler(NamedTuple):
    ratio: float
    follows_parent: bool

    def takes(self, trace_id: int, parent: SpanContext | None) -> bool:
        if parent and self.follows_parent:
            return parent.trace_flags.sampled
        return trace_id % 2**64 < self.ratio * 2**64


def find_sampler(settings: TracingSettings) -> Sampler:
    if settings.sample_ratio is not None:
        return Sampler(settings.sample_ratio, follows_parent=True)
    name = read_choice("OTEL_TRACES_SAMPLER", *(_PARENT_BASED + kind for kind in _KINDS), *_KINDS)
    ratio = _read_ratio() if name.endswith("ratio") else float(name.endswith("on"))
    return Sampler(ratio, follows_parent=name.startswith(_PARENT_BASED))


def _read_ratio() -> float:
    with contextlib.suppress(ValueError):
        if 0 <= (ratio := float(read_text("OTEL_TRACES_SAMPLER_ARG") or 1)) <= 1:
            return ratio
    warn_of("OTEL_TRACES_SAMPLER_ARG", "a number from 0 to 1")
    return 1.0
