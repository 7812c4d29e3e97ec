"""Makes one view of what each worker has seen."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from prometheus_client import Metric
from prometheus_client.samples import Sample

from proxy.admin.workers import Worker

SIBLING_WAIT_S = 1.5

Json = dict[str, Any]
Family = tuple[str, str, str, list[tuple[str, dict[str, str], str]]]
"""Name, description, type and samples. Values are text, as JSON has no NaN."""


async def ask_promptly(
    worker: Worker | None, path: str, wait_s: float = SIBLING_WAIT_S
) -> list[Any]:
    """Each sibling's reply, or None for one that gives none in time."""
    if worker is None:
        return []

    async def ask(number: int) -> Any:
        with contextlib.suppress(TimeoutError):
            return await asyncio.wait_for(worker.ask(number, "GET", path), wait_s)
        return None

    others = [number for number in range(worker.num_workers) if number != worker.number]
    return await asyncio.gather(*map(ask, others))


def as_families(metrics: Iterable[Metric]) -> list[Family]:
    return [
        (each.name, each.documentation, each.type, [*map(_as_text, each.samples)])
        for each in metrics
    ]


def _as_text(sample: Sample) -> tuple[str, dict[str, str], str]:
    return sample.name, sample.labels, str(float(sample.value))


def merged_metrics(by_worker: Mapping[int, Sequence[Family]]) -> list[Metric]:
    """All workers' metrics, with a `worker` label. In a sum, a restart would look like a reset."""
    merged: dict[str, Metric] = {}
    for number, families in sorted(by_worker.items()):
        for name, description, kind, samples in families:
            metric = merged.setdefault(name, Metric(name, description, kind))
            for sample_name, labels, value in samples:
                metric.add_sample(sample_name, labels | {"worker": str(number)}, float(value))
    return list(merged.values())


def merged_status(own: Json, others: Sequence[Json]) -> Json:
    everyone = [own, *others]
    queues = [each["queue"] for each in everyone]
    return own | {
        "workers": len(everyone),
        "saturated": any(each["saturated"] for each in everyone),
        "last_reload": max(
            filter(None, (each["last_reload"] for each in everyone)),
            key=lambda reload: reload["unix_s"],
            default=None,
        ),
        "queue": {
            "waiting": sum(queue["waiting"] for queue in queues),
            "held": sum(queue["held"] for queue in queues),
            "longest_wait_ms": max(queue["longest_wait_ms"] or 0 for queue in queues) or None,
        },
        # The live sessions and their tokens are shared through Redis, but each counts its waits.
        "sessions": own["sessions"]
        | {
            key: sum(each["sessions"][key] for each in everyone)
            for key in ("waiting", "waiting_tokens", "waits", "waits_at_bound")
        },
        "classes": [
            with_all_in_flight(alike) | {"waiting": sum(each["waiting"] for each in alike)}
            for alike in grouped([each["classes"] for each in everyone], "name")
        ],
        "backends": [
            with_all_in_flight(alike)
            for alike in grouped([each["backends"] for each in everyone], "name")
        ],
    }


def grouped(lists: Iterable[list[Json]], *keys: str) -> Iterable[list[Json]]:
    groups = defaultdict(list)
    for item in (item for each in lists for item in each):
        groups[tuple(item[key] for key in keys)].append(item)
    return groups.values()


def with_all_in_flight(alike: list[Json]) -> Json:
    """One entry with all workers' requests in flight, which none has while Redis is down."""
    own = sum(each["own_in_flight"] for each in alike)
    merged = alike[0] | {"own_in_flight": own, "in_flight": max(own, alike[0]["in_flight"])}
    return merged | {"state": "draining"} if own and merged.get("state") == "drained" else merged
