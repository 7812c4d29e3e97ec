"""Turns what the proxy has learnt about a backend into a simulated server's profile."""

from policies.predict.cost_model import Costs
from policies.scheduler.backend import Backend
from tracing.records import BackendRecord


def cost_keys(costs: Costs) -> dict[str, float]:
    scaled = {
        "request_ms": costs.request_s * 1e3,
        # A profile's step must take some time, but a fit may put it all on the sequences.
        "step_ms": max(costs.step_s * 1e3, 1e-3),
        "prefill_token_us": costs.prefill_token_s * 1e6,
        "attention_pair_ns": costs.attention_pair_s * 1e9,
        "answer_us": costs.answer_s * 1e6,
        "context_token_ns": costs.context_token_s * 1e9,
    }
    return {key: float(f"{value:.4g}") for key, value in scaled.items()}


def learnt_profile(backend: Backend) -> dict[str, float]:
    """The profile keys that are known. It is empty for a new backend with no metrics."""
    profile: dict[str, float] = {}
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
    profile, preemptions = (
        learnt_profile(backend),
        backend.report.preemptions if backend.report else None,
    )
    return BackendRecord(backend.name, backend.role, labels, models, profile, preemptions)
