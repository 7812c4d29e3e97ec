"""How many backends the present load calls for, as a figure to scale them on."""

import math
from collections.abc import Iterable

from policies.api.backend import Role
from policies.scheduler.backend import Backend

# Bursts and uneven placement take the rest.
_TARGET_UTILISATION = 0.75


def backends_needed(backends: Iterable[Backend], now: float) -> dict[Role, float]:
    needed: dict[Role, float] = {}
    for backend in backends:
        share = _utilisation(backend, now) / _TARGET_UTILISATION if backend.is_up else 0.0
        needed[backend.role] = needed.get(backend.role, 0.0) + share
    return needed


def _utilisation(backend: Backend, now: float) -> float:
    """How much of it is in use: 1 if its cache is full or its steps reach the TPOT target."""
    batch, report = backend.batch, backend.report
    kv_usage = (report and report.kv_usage) or 0.0
    if (costs := batch.model.costs) is None:
        return max(kv_usage, min(1, backend.view.load))
    prefill_share, target_s = backend.prefill_share.at(now), batch.tightest_tpot_s
    # More backends do nothing for a target that an idle one would miss.
    if backend.role == "prefill" or not costs.step_s < target_s < math.inf:
        return max(kv_usage, prefill_share)
    batch_s = batch.step_s(costs) - costs.step_s
    return max(kv_usage, (prefill_share * target_s + batch_s) / (target_s - costs.step_s))
