"""Tests suspects by removing them from a replay.

One removal often hides another: a second bottleneck takes over, or two remedies cure the same
misses. So all the suspects are removed together, and then each is put back in turn. Those whose
return brings misses back are the causes. More backends cure almost anything, so they are added
only for the misses that remain when all else is removed.
"""

import math
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from tokenlane.lab.search import MAX_BACKENDS
from tokenlane.report.diagnosis.causes import Remedy, Suspect
from tokenlane.report.diagnosis.misses import HEALTHY_MISS_SHARE
from tokenlane.report.replay.replays import Changes, Replays

# A cause must account for this share and this number of requests, or for a third of the misses.
_MIN_EFFECT_SHARE, _MIN_EFFECT = 0.02, 3
# The share of the misses that makes an effect large, and the share that more backends must save.
_LARGE_SHARE, _SHARE_FOR_GROWTH = 0.2, 0.1
# On a fleet that is only just large enough any small gain shows, so suspects are tried on one that
# is larger by this share.
_SPARE_SHARE = 0.2
_MAX_GROWTH = 16
_SIZE_PRECISION = 0.05


class Tested(NamedTuple):
    suspect: Suspect
    share_saved: float
    """The share of the replay's misses that its removal saves.

    It is the mean of the saving when it is removed alone, and with the other causes.
    """
    remedy: Remedy
    changes: Changes
    """The remedy's changes, and those of the other causes if it gains little without them."""


Removed = dict[Suspect, Remedy]


class Removal:
    """Finds out which suspects are causes, by replaying the run without them."""

    def __init__(self, replays: Replays, other_steps: Changes) -> None:
        """`other_steps` are the changes that remove the causes which needed no replay."""
        self._other_steps = other_steps
        self._replays, self._misses = replays, replays.misses
        self._size = len(replays.scenario.servers)
        self._base_misses = replays.misses(())
        self._allowed_misses = HEALTHY_MISS_SHARE * replays.num_counted
        beyond_chance = max(_MIN_EFFECT, _MIN_EFFECT_SHARE * replays.num_counted)
        self._min_effect = max(1.0, min(beyond_chance, self._base_misses / 3))
        self._large_effect = max(self._min_effect, _LARGE_SHARE * self._base_misses)

    def find_causes(
        self, suspects: Sequence[Suspect], fleet_size: Callable[[int], Suspect]
    ) -> list[Tested]:
        """The suspects that prove to be causes.

        Of two that explain the same misses, the earlier wins.
        """
        doubled = _backends(min(2 * self._size, MAX_BACKENDS))
        self._replays.run_all([doubled, *(each.changes for s in suspects for each in s.removals)])
        best = {s: max(s.removals, key=self._saved_alone) for s in suspects}
        # Removing a real cause alone can do harm, by loading the next bottleneck.
        helpful = {
            s: each
            for s, each in best.items()
            if s.is_fault or self._is_evident(s) or self._saved_alone(each) > -self._min_effect
        }
        causes = self._needed(helpful, (), self._min_effect)
        left = self._misses(_joined(causes) + self._other_steps)
        if (
            left >= self._allowed_misses + self._min_effect
            or left > self._base_misses - self._min_effect
        ):
            causes = self._with_growth(helpful, causes, fleet_size) or causes
        return [self._tested(causes, suspect) for suspect in causes]

    def _needed(
        self, removed: Removed, growth: Changes, enough: float, kept: Collection[Suspect] = ()
    ) -> Removed:
        """The removals that are needed, found by undoing each in turn.

        Those with little evidence are undone first, and then the least specific.
        """

        def is_weak(suspect: Suspect) -> bool:
            saved = self._saved_alone(removed[suspect])
            return saved < self._large_effect and not self._is_evident(suspect)

        needed = dict(removed)
        if not growth and self._misses(_joined(needed)) > self._base_misses - self._min_effect:
            return {s: each for s, each in removed.items() if s.is_fault}
        fewest = self._misses(_joined(needed) + growth)
        for suspect in sorted(removed, key=is_weak)[::-1]:
            if not (suspect.is_fault or suspect in kept):
                without = self._misses(_joined(needed, but=suspect) + growth)
                if without - fewest < enough:
                    del needed[suspect]
                    fewest = min(fewest, without)
        return needed

    def _with_growth(
        self, helpful: Removed, causes: Removed, fleet_size: Callable[[int], Suspect]
    ) -> Removed | None:
        """The causes together with the fleet's size, or None if more backends save too little.

        On an overloaded fleet no removal shows a gain, so the removals are tried on a larger one
        too.
        """
        if (count := self._fewest_backends(_joined(helpful))) is None:
            return None
        large = [each for each in causes if self._saved_beside(causes, each) >= self._large_effect]
        roomy = _backends(min(count + math.ceil(_SPARE_SHARE * count), MAX_BACKENDS))
        needed = self._needed(helpful, roomy, self._large_effect, large)
        if needed != helpful:
            count = self._fewest_backends(_joined(needed), at_least=count) or count
        suspect = fleet_size(count)
        needed[suspect] = suspect.removals[0]
        saved = self._misses(_joined(causes)) - self._misses(_joined(needed))
        return (
            needed
            if saved >= max(self._min_effect, _SHARE_FOR_GROWTH * self._base_misses)
            else None
        )

    def _fewest_backends(self, changes: Changes, at_least: int | None = None) -> int | None:
        """The fewest backends that make the run healthy, or past which more gain little.

        It is None if more backends do not help.
        """

        def misses(count: int) -> int:
            return self._misses(changes + (_backends(count) if count > self._size else ()))

        goal, most = self._allowed_misses, min(_MAX_GROWTH * self._size, MAX_BACKENDS)
        too_few, enough = (at_least or self._size) - 1, at_least or self._size
        while misses(enough) > goal:
            more = min(enough + 1 + enough // 4 if at_least else 2 * enough, most)
            gain = misses(enough) - misses(more)
            if more == enough or (
                gain < self._min_effect and misses(enough) < self._base_misses / 2
            ):
                goal = misses(enough) + self._min_effect / 2
                break
            too_few, enough = enough, more
        if misses(self._size) - misses(enough) < self._min_effect:
            return None
        while enough - too_few > max(1, _SIZE_PRECISION * enough):
            middle = (too_few + enough) // 2
            too_few, enough = (too_few, middle) if misses(middle) <= goal else (middle, enough)
        return enough

    def _tested(self, causes: Removed, suspect: Suspect) -> Tested:
        removal, fewest = causes[suspect], self._misses(_joined(causes))
        saved = (
            max(0, self._saved_alone(removal)) + max(0, self._saved_beside(causes, suspect))
        ) / 2
        enough = max(fewest + self._min_effect / 2, self._allowed_misses)
        mild = (m for m in suspect.milder if self._misses(_joined(causes | {suspect: m})) <= enough)
        remedy = next(mild, removal)
        pays_alone = self._saved_alone(remedy) >= min(saved, max(self._min_effect, saved / 2))
        changes = remedy.changes if pays_alone else _joined(causes | {suspect: remedy})
        return Tested(suspect, saved / max(1, self._base_misses), remedy, changes)

    def _is_evident(self, suspect: Suspect) -> bool:
        return bool(suspect.tied[self._replays.sample.rows].sum() >= self._large_effect)

    def _saved_alone(self, remedy: Remedy) -> int:
        return self._base_misses - self._misses(remedy.changes)

    def _saved_beside(self, removed: Removed, suspect: Suspect) -> int:
        return self._misses(_joined(removed, but=suspect)) - self._misses(_joined(removed))


def _backends(count: int) -> Changes:
    return (f"backends={count}",)


def _joined(removed: Removed, but: Suspect | None = None) -> Changes:
    remedies = [remedy for suspect, remedy in removed.items() if suspect is not but]
    return tuple(dict.fromkeys(change for remedy in remedies for change in remedy.changes))
