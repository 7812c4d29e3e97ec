"""Request classes: what a request must look like to belong to one, and its latency targets."""

from typing import Annotated, NamedTuple

from msgspec import Meta

from policies.api.settings import Count, Name, PositiveFloat, Settings


class Targets(NamedTuple):
    """One request's latency targets. None is no target."""

    ttft_ms: float | None
    tpot_ms: float | None
    total_ms: float | None


class RequestClass(Settings, frozen=True):
    name: Name

    min_prompt_tokens: Count = 0
    max_prompt_tokens: Count | None = None
    min_uncached_tokens: Count = 0
    max_uncached_tokens: Count | None = None
    min_output_tokens: Count = 0
    max_output_tokens: Count | None = None
    models: tuple[str, ...] = ()
    routes: tuple[str, ...] = ()
    tenants: tuple[str, ...] = ()

    backend_labels: dict[str, str] = {}
    priority: int = 0

    ttft_ms: PositiveFloat | None = None
    ttft_ms_per_1k_tokens: Annotated[float, Meta(ge=0)] = 0.0
    tpot_ms: PositiveFloat | None = None
    total_ms: PositiveFloat | None = None

    def __post_init__(self) -> None:
        for what in ("prompt", "uncached", "output"):
            low, high = f"min_{what}_tokens", f"max_{what}_tokens"
            if not _within(getattr(self, low), 0, getattr(self, high)):
                raise ValueError(f"{low} is above {high}, so nothing can match")

    @property
    def has_targets(self) -> bool:
        return bool(self.ttft_ms or self.ttft_ms_per_1k_tokens or self.tpot_ms or self.total_ms)

    @property
    def looks_at_cache(self) -> bool:
        return self.min_uncached_tokens > 0 or self.max_uncached_tokens is not None

    def matches(
        self,
        *,
        model: str | None,
        route: str,
        prompt_tokens: int,
        uncached_tokens: int,
        output_tokens: int,
        alias: str | None = None,
        tenant: str | None = None,
    ) -> bool:
        return (
            _within(prompt_tokens, self.min_prompt_tokens, self.max_prompt_tokens)
            and _within(output_tokens, self.min_output_tokens, self.max_output_tokens)
            and _within(uncached_tokens, self.min_uncached_tokens, self.max_uncached_tokens)
            and (not self.models or model in self.models or alias in self.models)
            and (not self.tenants or tenant in self.tenants)
            and (not self.routes or route in self.routes)
        )

    def targets(self, prompt_tokens: int) -> Targets:
        source = self if self.has_targets else _DEFAULT_TARGETS
        ttft_ms = (source.ttft_ms or 0) + source.ttft_ms_per_1k_tokens * prompt_tokens / 1000
        return Targets(ttft_ms or None, source.tpot_ms, source.total_ms)


def _within(value: int, low: int, high: int | None) -> bool:
    return low <= value and (high is None or value <= high)


DEFAULT_TPOT_MS = 50
_DEFAULT_TARGETS = RequestClass(
    "default", ttft_ms=1000, ttft_ms_per_1k_tokens=100, tpot_ms=DEFAULT_TPOT_MS
)

UNMATCHED = RequestClass("other")

DEFAULT_CLASSES = (
    RequestClass("short_prompt_short_answer", max_prompt_tokens=2048, max_output_tokens=512),
    RequestClass("short_prompt_long_answer", max_prompt_tokens=2048),
    RequestClass("long_prompt_short_answer", max_output_tokens=512),
    RequestClass("long_prompt_long_answer"),
)
