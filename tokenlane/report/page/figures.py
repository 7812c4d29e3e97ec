"""The sections that give a run's figures."""

from tokenlane.lab.record_files import describe_damage
from tokenlane.lab.tables import figure
from tokenlane.report.findings import Findings, Spread, phases_in
from tokenlane.report.page import plots
from tokenlane.report.page.document import Paragraph, Part, Plot, Section, Table
from tokenlane.report.pools import Pools
from tokenlane.report.sessions import SessionFindings
from tokenlane.report.stalls import Stall, Stalls
from tokenlane.report.usage import Usage

_MAX_USAGE_ROWS = 20
# A replay's good share must move by this many points to settle whether splitting paid.
_NOTABLE_GOOD_PCT = 1.0
_STALL_CAUSES = {
    "prefill": "another request's prefill",
    "preempted": "pre-empted",
    "backend": "a pause of the backend",
    "client": "a slow client",
    "proxy": "the proxy ran late",
    "held_back": "held back while other answers ran",
    "resumed": "a break, after which it was resumed",
}


def _spread(spread: Spread, decimals: int = 0) -> str:
    values = spread.p50, spread.p95, spread.p99
    return "-" if spread.p50 is None else " / ".join(figure(each, decimals) for each in values)


def _range(ends_ms: tuple[float, float] | None) -> str:
    return " to ".join(dict.fromkeys(f"{round(ms, ms < 100):g}" for ms in ends_ms or ())) or "-"


def workload_parts(findings: Findings) -> list[Part]:
    origin = "Simulated" if findings.source == "simulate" else f"Recorded by `{findings.source}`"
    facts = {
        "Started": findings.start if findings.source != "serve" else None,
        "Workload": findings.workload.get("source"),
        "Models": ", ".join(findings.models),
        "Servers": ", ".join(findings.fingerprints),
        "Routing": findings.setup.get("routing"),
    }
    line = f"{origin} with Tokenlane {findings.tokenlane_version}."
    lines = [line + "".join(f" {name}: {value}." for name, value in facts.items() if value)]
    lines += describe_damage(findings.torn_lines)
    if use := findings.cache_use:
        lines.append(use.in_words)
    headings = ["period", "requests", "seconds", "rate/s", "concurrency", "good %", "cached %"]
    headings += ["prompt tokens", "output tokens"]
    rows = [
        [
            *(name, str(each.requests), figure(each.duration_s), figure(each.requests_per_s, 1)),
            *(
                figure(value, 1)
                for value in (each.mean_concurrency, each.good_pct, each.cached_pct)
            ),
            *(_spread(each.prompt_tokens), _spread(each.output_tokens)),
        ]
        for name, each in findings.periods.items()
    ]
    return [*lines, Paragraph("note", "Lengths are p50 / p95 / p99."), Table(headings, rows)]


def latency_parts(findings: Findings) -> list[Part]:
    counts, times = [], []
    for name, each in findings.classes.items():
        targets = each.targets.ttft_ms, each.targets.tpot_ms, each.targets.total_ms
        num_errors = sum(each.steady_errors.values())
        counts.append(
            [
                name,
                str(each.requests),
                figure(each.good_pct, 1),
                str(num_errors),
                *map(_range, targets),
            ]
        )
        spreads = _spread(each.ttft_ms), _spread(each.tpot_ms, 1), _spread(each.gap_ms, 1)
        times.append([name, *spreads, _spread(each.last_token_ms)])
    headings = ["class", "requests", "good %", "errors"]
    headings += ["TTFT target ms", "TPOT target ms", "total target ms"]
    parts: list[Part] = [Table(headings, counts), *error_lines(findings)]
    whole = next(iter(findings.classes.values()))
    if whole.last_token_ms.p50 is not None:
        parts += [
            Paragraph("note", "Times are p50 / p95 / p99, in ms. Gaps include the warm-up."),
            Table(["class", "TTFT", "TPOT", "gap", "last token"], times),
        ]
        left_out = (
            f"{whole.without_ttft} requests showed no token and are left out of TTFT; "
            f"{whole.without_tpot} showed fewer than two and are left out of TPOT. A reply that "
            "is not streamed shows none."
        )
        parts += [Paragraph("note", left_out)] * bool(whole.without_tpot)
    return parts


def error_lines(findings: Findings) -> list[str]:
    whole = next(iter(findings.classes.values()))
    codes = ", ".join(f"{count:,} × `{code}`" for code, count in whole.steady_errors.items())
    lines = [f"Errors in steady state, the clients' own included: {codes}."] * bool(codes)
    if num_earlier := sum(whole.errors.values()) - sum(whole.steady_errors.values()):
        lines.append(f"Errors during the warm-up: {num_earlier:,}.")
    return [" ".join(lines)] if lines else []


def models_section(findings: Findings) -> Section:
    rows = [
        [
            *(name, str(each.requests), figure(each.good_pct, 1)),
            *(_spread(each.ttft_ms), _spread(each.tpot_ms, 1), _spread(each.last_token_ms)),
        ]
        for name, each in findings.by_model.items()
    ]
    note = (
        "Times are p50 / p95 / p99, in ms. To test a canary against its baseline, use "
        "`tokenlane compare RUN --model BASELINE --model CANARY`."
    )
    table = Table(["model", "requests", "good %", "TTFT", "TPOT", "last token"], rows)
    return Section("Latency by model, in steady state", [Paragraph("note", note), table])


def time_spent_section(findings: Findings) -> Section:
    rows, phases = [], phases_in(findings.time_spent)
    for name, spent in findings.time_spent.items():
        source = f"inferred for {spent.inferred_pct:.0f}%" if spent.inferred_pct else "the engines'"
        rows.append([name, source, *(figure(getattr(spent, phase)) for phase in phases)])
    headings = ["class", "figures", *(phase.replace("_", " ") for phase in phases)]
    note = "Mean ms of a served request."
    if any(spent.inferred_pct for spent in findings.time_spent.values()):
        note += (
            " Where an engine gave no times, prefill is inferred from the quickest prompts of that "
            "size and includes transport, and the rest of the wait counts as engine queue."
        )
    plot = Plot(lambda: plots.time_spent(findings.time_spent))
    return Section("Where the time went", [Paragraph("note", note), Table(headings, rows, 2), plot])


def pools_section(pools: Pools) -> Section:
    lines = [
        f"{pools.split_pct:.0f}% of served requests were split; {pools.fallbacks} more ran whole "
        "after a split had failed.",
        pools.balance_in_words,
        f"On average a split request spent {pools.prefill_wait_ms:,.0f} ms waiting for the prefill "
        f"pool and {pools.handover_ms:,.0f} ms on its hand-over. It spared the answers on its "
        f"decode backend {pools.stall_avoided_ms:,.0f} ms of stall in all.",
    ]
    rows = [
        [name, str(each.requests), figure(each.good_pct, 1), figure(each.ttft_p50_ms)]
        for name, each in {"split": pools.split, "whole": pools.whole}.items()
        if each
    ]
    table = Table(["prompts of like size", "requests", "good %", "median TTFT ms"], rows)
    return Section("Prefill and decode pools", [_whether_it_paid(pools), *lines, table])


def _whether_it_paid(pools: Pools) -> Paragraph:
    with_pct, without_pct = pools.replayed_good_pct, pools.good_pct_without_pools
    if with_pct is not None and without_pct is not None:
        result = "paid" if with_pct > without_pct else "did not pay"
        if abs(with_pct - without_pct) < _NOTABLE_GOOD_PCT:
            result = "made no difference to the good share"
        why = f"a replay has {with_pct:.1f}% good with the pools and {without_pct:.1f}% without"
    elif pools.short_pool:
        result, why = "did not pay", f"the {pools.short_pool} pool was too small"
    elif pools.stall_avoided_ms > pools.prefill_wait_ms + pools.handover_ms:
        result, why = (
            "probably paid",
            "it spared more time than it cost, though no replay tested it",
        )
    else:
        result, why = "did not pay", "it cost more time than it spared, though no replay tested it"
    return Paragraph("step", f"Splitting {result}: {why}.")


def sessions_section(sessions: SessionFindings) -> Section:
    line = (
        f"{sessions.count:,} sessions had {sessions.turns:,} turns in steady state, "
        f"{figure(sessions.good_pct, 1)}% of them good."
    )
    rows = [
        [
            *(each.session, str(each.turns), figure(each.good_pct, 1)),
            *(str(each.longest_prompt_tokens), figure(each.cached_pct, 1)),
            *(figure(each.ttft_p50_ms), figure(each.room_wait_s, 1)),
        ]
        for each in sessions.worst
    ]
    headings = ["session", "turns", "good %", "longest prompt", "cached %", "median TTFT ms"]
    table = Table([*headings, "waited for room, s"], rows)
    points = [Paragraph("point", each) for each in sessions.in_words]
    return Section(
        "SessionFindings", [line, *points, Paragraph("note", "Those that fared worst:"), table]
    )


def stalls_section(stalls: Stalls) -> Section:
    if not stalls.count:
        return Section("Stalls", ["No streamed answer stalled."])
    counts = "; ".join(f"{_STALL_CAUSES[cause]}, {n:,}" for cause, n in stalls.by_cause.items())
    line = f"There were {stalls.count:,} in {stalls.requests:,} answers. By cause: {counts}."
    rows = [
        [
            *(_cause_of(each), each.backend, each.request),
            *(figure(each.gap_ms), str(each.answers_stalled), each.at or f"{each.at_s:,.1f} s"),
        ]
        for each in stalls.worst
    ]
    headings = ["cause", "backend", "worst hit request", "its gap, ms", "answers stalled", "at"]
    return Section(
        "Stalls", [line, Paragraph("note", "The worst events:"), Table(headings, rows, 3)]
    )


def _cause_of(stall: Stall) -> str:
    if stall.prefill_request is None:
        return _STALL_CAUSES[stall.cause]
    return f"prefill of {stall.prefill_tokens:,} tokens for request {stall.prefill_request}"


def usage_section(usage: dict[str, dict[str, Usage]]) -> Section:
    headings = ["requests", "errors", "refusals", "prompt tokens", "cached tokens", "output tokens"]
    parts: list[Part] = []
    for group, by_name in usage.items():
        if group == "backend" or list(by_name) != ["(none)"]:
            rows = [[name, *_usage_cells(each)] for name, each in by_name.items()]
            parts.append(Table([group, *headings, "good %"], rows[:_MAX_USAGE_ROWS]))
            if (num_more := len(rows) - _MAX_USAGE_ROWS) > 0:
                parts.append(Paragraph("note", f"And {num_more:,} more, which `--csv` lists."))
    if count := sum(each.estimated_requests for each in usage["backend"].values()):
        note = f"A count marked ~ includes estimates: the backends gave no usage for {count:,}"
        parts.append(Paragraph("note", f"{note} requests."))
    return Section("Usage, over the whole run", parts)


def _usage_cells(usage: Usage) -> list[str]:
    mark = "~" if usage.estimated_requests else ""
    tokens = usage.prompt_tokens, usage.cached_tokens, usage.output_tokens
    return [
        *(f"{count:,}" for count in (usage.requests, usage.errors, usage.refusals)),
        *(f"{mark}{count:,}" for count in tokens),
        figure(usage.good_pct, 1),
    ]


def what_if_section(findings: Findings) -> Section:
    rows = [
        [
            "" if number else f"{name} (mean {group.typical.output_tokens:.0f} tokens)",
            each.change,
            *(figure(each.ttft_ms), figure(each.total_ms), figure(each.saved_ms)),
        ]
        for name, group in findings.what_if.items()
        for number, each in enumerate(group.scenarios)
    ]
    headings = ["for", "with", "TTFT ms", "last token ms", "saved ms"]
    note = "Arithmetic on the mean request. It leaves out that a faster fleet also queues less."
    return Section("What if", [Paragraph("note", note), Table(headings, rows, 2)])
