"""Sums what each tenant, model and backend used over the whole run."""

import csv
import io
import re
from collections import defaultdict

import numpy as np
from msgspec import Struct
from msgspec.structs import astuple

from tokenlane.report.columns import CLIENT_OUTCOMES, Columns, Floats, Mask, Names
from tracing.timeline import Outcome

Counts = dict[str, Floats | Mask]

_REFUSALS = "backend_429", "backend_503"

# Matches a name that a spreadsheet would take for a formula, a number, a truth value or a date.
_NOT_TEXT = re.compile(
    r"[\W\d]|(true|false)$|(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\W*\d", re.I
)


class Usage(Struct):
    requests: int
    errors: int
    refusals: int
    """The requests that the proxy or a backend answered with 429 or 503."""
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    estimated_requests: int
    """The requests whose backend gave no usage, so that their tokens are the proxy's estimates."""
    good_pct: float | None
    """The good share, without bad requests and those whose client left."""


def find_usage(run: Columns) -> dict[str, dict[str, Usage]]:
    """The usage by `tenant`, `model` and `backend`, and then by name, with the largest first."""
    refused = run.has_outcome(Outcome.BUSY, Outcome.NO_BACKEND)
    is_ok, has_left = run.has_outcome(Outcome.OK), run.has_outcome(Outcome.CLIENT_LEFT)
    # A request that got no answer has a prompt length too, but no backend computed it.
    used = is_ok | (run["output_tokens"] > 0)
    tokens = ("prompt_tokens", "cached_tokens", "output_tokens")
    counts: Counts = {
        "requests": np.ones(len(run)),
        "errors": ~(is_ok | refused | has_left),
        "refusals": refused,
        **{name: used * np.nan_to_num(run[name]) for name in tokens},
        "estimated_requests": used * run["tokens_estimated"],
        "good": run["good"],
        "judged": ~run.has_outcome(*CLIENT_OUTCOMES),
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
    refused = np.isin(codes[retried], [run.names["error"].get(code, -1) for code in _REFUSALS])
    failing: Counts = {"requests": np.ones(len(refused)), "errors": ~refused, "refusals": refused}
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


def as_csv(usage: dict[str, dict[str, Usage]]) -> str:
    writer = csv.writer(text := io.StringIO())
    writer.writerow(["by", "name", *Usage.__struct_fields__])
    for group, by_name in usage.items():
        for name, each in by_name.items():
            *counts, good_pct = astuple(each)
            shown = f"'{name}" if _NOT_TEXT.match(name) else name
            writer.writerow([group, shown, *counts, "" if good_pct is None else f"{good_pct:.2f}"])
    return text.getvalue()
