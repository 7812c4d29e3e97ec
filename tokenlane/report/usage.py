"""Sums what each tenant, model and backend used over the whole run."""

from collections import defaultdict
from pathlib import Path

import numpy as np
from msgspec import Struct
from msgspec.structs import astuple

from tokenlane.lab.spreadsheets import write_csv
from tokenlane.report.columns import Columns, Floats, Mask, Names
from tracing.judge import Grade

Counts = dict[str, Floats | Mask]


class Usage(Struct):
    requests: int
    errors: int
    refusals: int
    """The requests that the proxy itself answered with 429 or 503."""
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    estimated_requests: int
    """The requests whose backend gave no usage, so that their tokens are the proxy's estimates."""
    good_pct: float | None


def find_usage(run: Columns) -> dict[str, dict[str, Usage]]:
    """The usage by `tenant`, `model` and `backend`, and then by name, with the largest first."""
    counts: Counts = {
        "requests": np.ones(len(run)),
        "errors": run.has_grade(Grade.FAILED),
        "refusals": run.has_grade(Grade.REFUSED),
        **{
            name: run[f"used_{name}"]
            for name in ("prompt_tokens", "cached_tokens", "output_tokens")
        },
        "estimated_requests": (run["used_prompt_tokens"] > 0) * run["tokens_estimated"],
        "good": run.has_grade(Grade.GOOD),
        "judged": ~run.has_grade(Grade.CLIENT),
    }
    return {
        "tenant": _summed(run.names["tenant"], [(run["tenant"], counts)]),
        "model": _summed(run.names["model"], [(run["model"], counts)]),
        "backend": _summed(run.names["backend"], _by_backend(run, counts)),
    }


def _by_backend(run: Columns, counts: Counts) -> list[tuple[Floats, Counts]]:
    """The counts by backend.

    A request also counts for its prefiller, and for any that failed it.
    """
    split = ~np.isnan(run["handed_over_ms"])
    prompts = ("prompt_tokens", "cached_tokens")
    decoding = counts | {name: counts[name] * ~split for name in prompts}
    prefilling = {name: counts[name][split] for name in ("requests", *prompts, "good", "judged")}
    rows, backends, codes = run.failures()
    # A request's last failure is among its own errors already.
    is_last = np.append(np.diff(rows) != 0, True)[: len(rows)]
    retried = ~(is_last & (run["backend"][rows] == backends) & (run["error"][rows] == codes))
    failing: Counts = dict.fromkeys(("requests", "errors"), np.ones(retried.sum()))
    return [
        (run["backend"], decoding),
        (run["prefill_backend"][split], prefilling),
        (backends[retried], failing),
    ]


def _summed(names: Names, parts: list[tuple[Floats, Counts]]) -> dict[str, Usage]:
    labels = ["(none)", *names.in_order]
    sums: defaultdict[str, Floats] = defaultdict(lambda: np.zeros(len(labels)))
    for numbers, counts in parts:
        places = np.nan_to_num(numbers + 1).astype(np.intp)
        for name, values in counts.items():
            sums[name] += np.bincount(places, values, len(labels))
    good, judged = sums.pop("good"), sums.pop("judged")
    return {
        labels[place]: Usage(
            **{name: int(each[place]) for name, each in sums.items()},
            good_pct=float(100 * good[place] / judged[place]) if judged[place] else None,
        )
        for place in np.argsort(-sums["requests"], kind="stable")
        if sums["requests"][place]
    }


def write_usage(path: Path, usage: dict[str, dict[str, Usage]]) -> None:
    rows = [
        [group, name, *astuple(each)]
        for group, named in usage.items()
        for name, each in named.items()
    ]
    write_csv(path, ["by", "name", *Usage.__struct_fields__], rows)
