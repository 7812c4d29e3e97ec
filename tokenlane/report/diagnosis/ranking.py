"""Counts the misses that each cause accounts for, by replay or by evidence."""

from collections.abc import Sequence
from typing import NamedTuple

from tokenlane.report.columns import Mask
from tokenlane.report.diagnosis.causes import Cause, Remedy, Suspect
from tokenlane.report.diagnosis.removal import Tested
from tokenlane.report.replay.replays import Changes

# Without a replay, a cause after the first must have this share of the misses.
_NOTABLE_SHARE = 0.15


class Ranked(NamedTuple):
    """A suspect, the number of misses that it accounts for, and the remedy to advise."""

    suspect: Suspect
    misses: float
    remedy: Remedy
    changes: Changes = ()


def from_replay(tested: Tested, num_misses: int) -> Ranked:
    return Ranked(tested.suspect, tested.share_saved * num_misses, tested.remedy, tested.changes)


def by_evidence(suspects: Sequence[Suspect], misses: Mask) -> list[Ranked]:
    """Ranks suspects without a replay. Each miss counts for the first one that it is tied to."""
    ranked, left = [], misses.copy()
    for suspect in suspects:
        ranked.append(Ranked(suspect, (suspect.tied & left).sum(), suspect.removals[0]))
        left &= ~suspect.tied
    least = min(_NOTABLE_SHARE * misses.sum(), max(each.misses for each in ranked))
    return [each for each in ranked if each.misses >= least]


def merged_by_cause(ranked: Sequence[Ranked]) -> list[Ranked]:
    """One entry for each cause, with the remedy of its largest part, or the last of equal ones."""
    by_cause: dict[Cause, Ranked] = {}
    for each in ranked:
        if earlier := by_cause.get(each.suspect.cause):
            larger = each if each.misses >= earlier.misses else earlier
            each = larger._replace(misses=each.misses + earlier.misses)
        by_cause[each.suspect.cause] = each
    return list(by_cause.values())
