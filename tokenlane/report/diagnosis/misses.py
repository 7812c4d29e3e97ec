"""Finds which requests missed their targets, in which way, and where their time went."""

import math
from functools import cached_property
from typing import Literal

import numpy as np

from tokenlane.report.columns import Columns, Floats, Mask
from tokenlane.report.phases import Phases
from tokenlane.report.wording import in_ms, listed
from tracing.judge import Grade

SlowTo = Literal["start", "continue", "start and continue"] | None

HEALTHY_MISS_SHARE = 0.01
# The share of the misses that must be slow in a way for the verdict to mention it.
_COMMON_SHARE = 0.2


class Misses:
    """A run's misses.

    Each is in one of `refused`, `failed`, `on_ttft`, `on_tpot` and `on_total`.
    """

    def __init__(self, run: Columns, phases: Phases, steady: Mask) -> None:
        self._run, self._phases = run, phases
        judged = steady & ~run.has_grade(Grade.CLIENT)
        self.judged = judged if judged.any() else steady
        self.num_left_out = int((steady & ~self.judged).sum())
        self.missed = self.judged & ~run.has_grade(Grade.GOOD)

        late = self.missed & run.has_grade(Grade.SLOW)
        self.refused = self.missed & run.has_grade(Grade.REFUSED)
        self.failed = self.missed & ~late & ~self.refused
        has_left_early = (run["streamed"] == 1) & np.isnan(run["ttft_ms"])
        self.waited_ms = np.where(has_left_early, run["ended_ms"], run["ttft_ms"])
        """TTFT, or the time until a stream's client gave up on its first token."""
        self.num_gaps = np.nan_to_num(run["output_tokens"] - 1).clip(0)
        over_ttft_ms = _excess(self.waited_ms, run["ttft_target_ms"])
        over_tpot_ms = _excess(run["tpot_ms"], run["tpot_target_ms"]) * self.num_gaps
        self.on_ttft = late & (over_ttft_ms > 0) & (over_ttft_ms >= over_tpot_ms)
        self.on_tpot = late & (over_tpot_ms > 0) & ~self.on_ttft
        self.on_total = late & ~self.on_ttft & ~self.on_tpot

        implied_ms = run["ttft_target_ms"] + self.num_gaps * np.nan_to_num(run["tpot_target_ms"])
        self.total_target_ms = np.where(
            np.isnan(run["total_target_ms"]), implied_ms, run["total_target_ms"]
        )
        over_total_ms = _excess(run["ended_ms"], self.total_target_ms)
        self.excess_ms = np.where(self.on_total, over_total_ms, np.fmax(over_ttft_ms, over_tpot_ms))
        """The time by which each request missed its target."""

        has_waited = phases.start - phases.prefill >= self.excess_ms / 2
        is_start_over = _excess(phases.start, run["ttft_target_ms"]) >= self.excess_ms / 2
        self.slow_start: Mask = self.on_ttft | (self.on_total & (has_waited | is_start_over))
        self.slow_tokens: Mask = late & ~self.slow_start
        self._slow_in_both = late & (over_ttft_ms > 0) & (over_tpot_ms > 0)

    @property
    def is_healthy(self) -> bool:
        return bool(self.missed.sum() <= HEALTHY_MISS_SHARE * self.judged.sum())

    @property
    def slow_to(self) -> SlowTo:
        starts, continues = (
            (slow | self._slow_in_both).sum() > _COMMON_SHARE * self.missed.sum()
            for slow in (self.slow_start, self.slow_tokens)
        )
        if starts and continues:
            return "start and continue"
        return "start" if starts else "continue" if continues else None

    def mostly_in(self, phase: str) -> Mask:
        """The slow starts of which that phase was the longest part."""
        phase_ms: Floats = getattr(self._phases, phase)
        return self.slow_start & (phase_ms >= self._longest_phase_ms)

    @cached_property
    def _longest_phase_ms(self) -> Floats:
        each = self._phases
        longest: Floats = np.fmax.reduce(
            [each.proxy_queue, each.engine_queue, each.prefill, each.handover]
        )
        return longest

    def in_words(self) -> list[str]:
        total = f"{self.missed.sum():,} of {self.judged.sum():,}"
        lines = [f"{total} requests missed their targets or failed."]
        if self.num_left_out:
            lines.append(
                f"{self.num_left_out:,} more were bad requests, or their client left in time."
            )
        kinds = [
            (self.on_ttft, self._ttft_in_words),
            (self.on_tpot, self._tpot_in_words),
            (self.on_total, self._total_in_words),
            (self.refused, lambda: f"were refused by the proxy: {self.codes(self.refused)}."),
            (self.failed, lambda: f"failed: {self.codes(self.failed)}."),
        ]
        return lines + [f"{among.sum():,} {words()}" for among, words in kinds if among.any()]

    def ways(self, among: Mask) -> list[str]:
        kinds = {
            "on TTFT": self.on_ttft,
            "on TPOT": self.on_tpot,
            "on total time": self.on_total,
            "refused": self.refused,
            "failed": self.failed,
        }
        return [f"{count:,} {way}" for way, own in kinds.items() if (count := (own & among).sum())]

    def codes(self, among: Mask) -> str:
        counts = self._run.counts("error", among)
        if num_without := int(among.sum()) - counts.total():
            counts["no code"] = num_without
        return ", ".join(f"{count:,} × `{code}`" for code, count in counts.most_common())

    def _ttft_in_words(self) -> str:
        row, against = self._median(self.on_ttft, self.waited_ms, self._run["ttft_target_ms"])
        return f"missed mainly on TTFT. The median one had {against}{self._start_in_words(row)}."

    def _tpot_in_words(self) -> str:
        row, against = self._median(self.on_tpot, self._run["tpot_ms"], self._run["tpot_target_ms"])
        gap_ms = self._run["median_gap_ms"][row]
        usual = f", and its median gap was {in_ms(gap_ms)}" if gap_ms > 0 else ""
        return f"missed mainly on TPOT. The median one had {against}{usual}."

    def _total_in_words(self) -> str:
        row, against = self._median(self.on_total, self._run["ended_ms"], self.total_target_ms)
        return (
            f"took too long as a whole. The median one took {against}{self._start_in_words(row)}."
        )

    def _start_in_words(self, row: int) -> str:
        phases = self._phases
        parts_ms = {
            "in the proxy's queue": phases.proxy_queue[row],
            "in the engine's queue": phases.engine_queue[row],
            "on prefill": phases.prefill[row],
            "on the hand-over to decode": phases.handover[row],
        }
        parts = [f"{in_ms(ms)} {where}" for where, ms in parts_ms.items() if ms >= 1]
        return f", with {listed(parts)}" if parts else ""

    def _median(self, among: Mask, values_ms: Floats, targets_ms: Floats) -> tuple[int, str]:
        """The median request and its figure in words.

        It is one real request, since separate medians of the parts need not add up.
        """
        rows = np.flatnonzero(among)
        row = int(rows[np.argsort(values_ms[rows] / targets_ms[rows])[len(rows) // 2]])
        # Rounded up, so that a narrow miss does not read as a tie.
        unit_ms = 1 if values_ms[row] >= 100 else 0.1
        took = in_ms(math.ceil(values_ms[row] / unit_ms) * unit_ms)
        if math.isnan(targets_ms[row]):
            return row, took
        return row, f"{took} against a target of {in_ms(targets_ms[row])}"


def _excess(values_ms: Floats, targets_ms: Floats) -> Floats:
    return np.nan_to_num(values_ms - targets_ms).clip(0)
