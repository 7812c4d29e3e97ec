"""Turns fitted costs, and all else that the proxy knows of a backend, into a profile's keys."""

from typing import Any

from policies.predict.step_time import Costs
from policies.scheduler.backend import Backend
from tracing.records import BackendRecord


def cost_keys(costs: Costs) -> dict[str, Any]:
    scaled = {
        "request_ms": costs.request_s * 1e3,
        # A profile's step must take some time, but a fit may put it all on the sequences.
        "step_ms": max(costs.step_s * 1e3, 1e-3),
        "prefill_token_us": costs.prefill_token_s * 1e6,
        "attention_pair_ns": costs.attention_pair_s * 1e9,
        "answer_us": costs.answer_s * 1e6,
        "context_token_ns": costs.context_token_s * 1e9,
        "mixed_context_token_ns": costs.mixed_context_token_s * 1e9,
    }
    points = zip(costs.knots[1:], costs.curve_s[1:], strict=True)
    curve = [(tokens, _rounded(time_s * 1e3)) for tokens, time_s in points]
    return {key: _rounded(value) for key, value in scaled.items()} | {"curve_ms": curve}


def learnt_profile(backend: Backend) -> dict[str, Any]:
    """The profile keys that are known. It is empty for a new backend with no metrics."""
    profile: dict[str, Any] = {}
    if costs := backend.batch.model.costs:
        profile = cost_keys(costs) | {"token_budget": max(1, round(costs.step_budget))}
    if backend.report and backend.report.kv_capacity_tokens:
        profile["cache_tokens"] = backend.report.kv_capacity_tokens
    if backend.report and backend.report.block_tokens:
        profile["block_tokens"] = backend.report.block_tokens
    if backend.slots.limit:
        profile["max_running"] = backend.slots.limit
    return profile


def backend_record(backend: Backend) -> BackendRecord:
    labels, models = dict(backend.labels), sorted(backend.models or ())
    profile = learnt_profile(backend)
    preemptions = backend.report.preemptions if backend.report else None
    curve = profile.pop("curve_ms", [])
    return BackendRecord(backend.name, backend.role, labels, models, profile, preemptions, curve)


def _rounded(value: float) -> float:
    return float(f"{value:.4g}")
