"""The section of a report that judges its batches."""

from tokenlane.lab.tables import figure
from tokenlane.report.batches import Batch
from tokenlane.report.page.document import Paragraph, Part, Section, Table

_NOTABLE_IDLE_PCT = 10
# With an answer this long beside the whole batch, the batch could not have ended much sooner.
_BINDING_SHARE = 0.85
_MAX_ROWS = 20


def batches_section(batches: list[Batch], routing: str | None) -> Section:
    largest = max(batches, key=lambda each: each.requests)
    headings = ["tenant", "from s", "requests", "unserved", "took s", "idle tail s", "idle %"]
    rows = [
        [
            *(each.tenant or "none", figure(each.start_s), f"{each.requests:,}"),
            *(f"{each.unserved:,}", figure(each.duration_s, 1), figure(each.idle_tail_s, 1)),
            *(
                figure(each.idle_pct, 1),
                f"{each.output_tokens_per_s:,.0f}",
                figure(each.cached_pct, 1),
            ),
        ]
        for each in batches
        if len(batches) <= _MAX_ROWS or each.requests >= largest.requests / 2
    ]
    parts: list[Part] = [
        Table([*headings, "tokens a second", "cached %"], rows[:_MAX_ROWS]),
        Paragraph(
            "note",
            "A batch is a burst of requests that are not streamed and have no targets of their "
            "own, so each is good if it was served. Its idle tail begins when the first backend "
            "runs out of its work. The idle share is the backends' time lost in that tail.",
        ),
    ]
    if is_uneven := largest.idle_pct > _NOTABLE_IDLE_PCT:
        parts.insert(1, Paragraph("step", _advice(largest, routing)))
    tone = "warning" if is_uneven or largest.unserved else "good"
    what = "Batch" if len(batches) == 1 else f"Largest of {len(batches)} batches"
    title = f"{what}: {largest.requests:,} requests in {largest.duration_s:,.1f} s"
    return Section(f"{title}, with {largest.idle_pct:.0f}% of the fleet's time idle", parts, tone)


def _advice(batch: Batch, routing: str | None) -> str:
    if batch.longest_s > _BINDING_SHARE * batch.duration_s:
        return (
            f"One request ran for {batch.longest_s:,.1f} s, so the longest answers set the time. "
            "Try next: lower max_tokens, or send the next batch before this one has ended."
        )
    if routing not in ("slo", None):
        return (
            f"`{routing}` sends everything to the engines at once, where nothing can move. "
            "Try next: route with `slo`, which keeps the excess in the proxy."
        )
    return "Long answers started late. Try next: send the prompts with the longest answers first."
