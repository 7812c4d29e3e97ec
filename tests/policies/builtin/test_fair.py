from collections import Counter
from random import Random

import pytest

from tests.support.simulations import job, simulation
from tracing.judge import percentiles

LIMIT = [{"policy": "concurrency", "per_backend": 32}]


def traffic(tenant, rate, duration_s, prompt_tokens, from_s=0):
    rng = Random(tenant)
    return [
        job(from_s + rng.uniform(0, duration_s), prompt_tokens, rng.randint(20, 200), tenant=tenant)
        for _ in range(round(rate * duration_s))
    ]


def run(jobs, policy="fair", **sections):
    queue = {"policy": policy, "max_wait_s": 3600}
    return simulation(2, classes=[], admission=LIMIT, queue=queue, **sections).run(jobs)


def test_a_flood_at_most_doubles_a_light_tenants_p95_ttft_and_nobody_is_refused():
    light, flood = traffic("light", 3, 20, 4000), traffic("heavy", 150, 20, 400)
    runs = run(light), run(light + flood), run(light + flood, "fifo")
    quiet, fair, fifo = (
        percentiles((r.ttft_ms for r in each[: len(light)]), 95)[0] for each in runs
    )
    assert fair < 2 * quiet and fifo > 10 * quiet
    assert {record.status for record in runs[1]} == {200}


def test_service_follows_weight_and_time_away_earns_little_credit():
    tenants = [{"name": "big", "keys": ["b"], "weight": 3}, {"name": "small", "keys": ["s"]}]
    jobs = traffic("big", 150, 10, 400) + traffic("small", 300, 3, 400, from_s=5)
    sent = [(r.tenant, r.arrived_s + r.queue_ms / 1000) for r in run(jobs, tenants=tenants)]
    shares = Counter(tenant for tenant, at_s in sent if 6 < at_s < 16)
    assert shares["big"] / shares["small"] == pytest.approx(3, rel=0.15)


def test_a_full_queue_turns_away_the_tenant_that_filled_it():
    jobs = traffic("light", 5, 3, 400) + traffic("heavy", 200, 3, 400)
    queue = {"policy": "fair", "max_waiting": 20}
    records = simulation(2, classes=[], admission=LIMIT, queue=queue).run(jobs)
    assert {record.tenant for record in records if record.status == 429} == {"heavy"}
