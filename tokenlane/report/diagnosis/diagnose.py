"""Names the causes of a run's misses, ranks them, and gives each a next step."""

import shlex
from dataclasses import replace
from functools import partial

import numpy as np

from tokenlane.lab.jobs import LabError
from tokenlane.report.columns import Mask
from tokenlane.report.diagnosis import backend_suspects, config_suspects
from tokenlane.report.diagnosis.case import Case
from tokenlane.report.diagnosis.causes import SUMMARIES, Cause, Suspect
from tokenlane.report.diagnosis.misses import HEALTHY_MISS_SHARE
from tokenlane.report.diagnosis.plain_causes import PLAIN_CAUSES
from tokenlane.report.diagnosis.ranking import Ranked, by_evidence, from_replay, merged_by_cause
from tokenlane.report.diagnosis.removal import Removal
from tokenlane.report.diagnosis.verdict import Finding, Replayed, Step, Trial, Verdict
from tokenlane.report.replay.recorded import ReplayOptions
from tokenlane.report.replay.replays import Replays
from tokenlane.report.replay.sample import take_sample
from tokenlane.report.wording import listed

# A class or a tenant is failing with this share of misses, and this many or nothing else.
_FAILING_SHARE, _MIN_FAILING = 0.05, 3
_MAX_TENANTS, _MAX_SENDERS = 3, 50
_WHATEVER_THE_LOAD = (
    *("errors", "slow clients", "decode speed", "prefill speed"),
    *("a backend refuses", "one slow backend"),
)


class Diagnosis:
    def __init__(self, case: Case, options: ReplayOptions) -> None:
        run = case.run
        self._command = [
            "tokenlane",
            "report",
            *map(str, run.paths),
            *run.period.flags,
            *options.flags,
        ]
        self._why_no_replay = case.recorded.doubt if options.is_wanted else "replay is turned off"
        self._replays: Replays | None = None
        self._examine(case)

    def _examine(self, case: Case) -> None:
        """Finds the causes that need no replay, and the misses that they leave."""
        self._case, self._misses = case, case.misses
        faults = backend_suspects.refusing_backends(case), backend_suspects.slow_backend(case)
        self._faults = [each for each in faults if each]
        self._plain: list[Suspect] = []
        self._unproven = case.misses.missed.copy()
        for fault in self._faults:
            self._unproven &= ~_proven(fault, case)
        for find in PLAIN_CAUSES if not case.misses.is_healthy else ():
            if suspect := find(case, self._unproven):
                self._plain.append(suspect)
                self._unproven &= ~suspect.tied

    def replays(self) -> Replays:
        """The run's replays, which may be in doubt. Raises LabError if none is possible."""
        if self._replays is None:
            scenario, misses = self._case.recorded.scenario, self._misses
            target = self._unproven if self._unproven.any() else misses.missed
            sample = take_sample(self._case.run, misses.judged, target, len(scenario.servers))
            self._replays = Replays(scenario, sample, ~misses.missed | self._unproven)
        return self._replays

    def faithful_replays(self) -> Replays | None:
        """The replays if they reproduce the run. Otherwise it notes why not, and returns None."""
        if self._why_no_replay:
            return None
        try:
            replays = self.replays()
        except LabError as error:
            self._why_no_replay = str(error)
            return None
        if not replays.doubt:
            return replays
        # The recorded profiles are then no evidence either.
        self._why_no_replay = replays.doubt
        self._examine(
            replace(self._case, recorded=self._case.recorded._replace(doubt=replays.doubt))
        )
        return None

    def verdict(self) -> Verdict:
        misses, replays = self._misses, None
        if misses.is_healthy:
            ranked = [Ranked(each, 0, each.removals[0]) for each in self._faults]
        else:
            replays = self.faithful_replays()
            ranked = self._ranked(replays)
        findings = [self._finding(each, replays) for each in ranked]
        cause: Cause = "healthy" if misses.is_healthy else findings[0].cause
        how, failing = (
            misses.in_words(),
            self._failing() if misses.is_healthy else self._tenants(findings),
        )
        is_replayed = replays is not None and not self._why_no_replay
        return Verdict(
            cause,
            SUMMARIES[cause],
            None if misses.is_healthy else misses.slow_to,
            [*how, *failing, *(line for each in findings for line in each.evidence)],
            findings[0].step.advice if findings else "Nothing.",
            how,
            failing,
            findings,
            "replay" if is_replayed else "evidence",
            self._basis(replays if is_replayed else None),
            _replayed(replays) if replays else None,
        )

    def _ranked(self, replays: Replays | None) -> list[Ranked]:
        case, num_unproven = self._case, int(self._unproven.sum())
        ranked = [Ranked(s, s.tied.sum(), s.removals[0]) for s in self._plain]
        ranked += [Ranked(s, _proven(s, case).sum(), s.removals[0]) for s in self._faults]
        allowed = HEALTHY_MISS_SHARE * self._misses.judged.sum()
        if num_unproven > allowed or num_unproven > max(
            [each.misses for each in ranked], default=0
        ):
            suspects, tested = self._suspects(), []
            if replays:
                testable = [s for s in suspects if all(each.changes for each in s.removals)]
                fleet_size = partial(config_suspects.fleet_size, case)
                steps = tuple(each for s in self._plain for each in s.removals[0].changes)
                tested = Removal(replays, steps).find_causes(testable, fleet_size)
            if any(each.share_saved for each in tested):
                ranked += [from_replay(each, num_unproven) for each in tested]
            else:
                self._why_no_replay = self._why_no_replay or "no change to a replay saved a miss"
                ranked += by_evidence([*suspects, config_suspects.fleet_size(case)], self._unproven)
        first, *rest = sorted(merged_by_cause(ranked), key=lambda each: -each.misses)
        return [first, *(each for each in rest if each.suspect.is_fault or each.misses > allowed)]

    def _suspects(self) -> list[Suspect]:
        """All suspects, with the most specific first, and of those the cheapest to remove."""
        case = self._case
        found = (
            *self._faults,
            *config_suspects.admission_limits(case),
            config_suspects.slow_transfer(case),
            config_suspects.pool_imbalance(case),
            backend_suspects.engine_slots(case),
            backend_suspects.small_token_budget(case),
            config_suspects.routing(case),
            backend_suspects.cache_size(case),
            backend_suspects.large_token_budget(case),
        )
        return [each for each in found if each]

    def _finding(self, ranked: Ranked, replays: Replays | None) -> Finding:
        suspect, remedy, count = ranked.suspect, ranked.remedy, round(ranked.misses)
        changes, words, good_pct = ranked.changes or remedy.changes, remedy.command, None
        gain = f"It would save up to {count:,} misses." if count else "It would add headroom."
        if changes:
            words = [*self._command, *(word for each in changes for word in ("--try", each))]
            if replays:
                good_pct = replays.good_pct(changes)
                beside = "together with the other steps, " * (changes != remedy.changes)
                gain = (
                    f"In the replay, {beside}that takes the good share from "
                    f"{replays.good_pct(()):.1f}% to {good_pct:.1f}%."
                )
        step = Step(remedy.advice, gain, shlex.join(words) or None, list(changes), good_pct)
        return Finding(suspect.cause, SUMMARIES[suspect.cause], count, suspect.evidence, step)

    def _failing(self) -> list[str]:
        run, misses, lines = self._case.run, self._misses, []
        for group in ("class", "tenant"):
            totals = run.counts(group, misses.judged)
            for name, count in run.counts(group, misses.missed).most_common():
                if count >= max(_FAILING_SHARE * totals[name], min(_MIN_FAILING, totals[name])):
                    ways = misses.ways(misses.missed & run.has(group, name))
                    lines.append(
                        f"The {group} `{name}` is failing: {count:,} of its {totals[name]:,} "
                        f"requests missed ({listed(ways)})."
                    )
        return lines

    def _tenants(self, findings: list[Finding]) -> list[str]:
        """Which tenant suffers most and, if load is a cause, whose load it was."""
        run, misses = self._case.run, self._misses
        totals, suffering = run.counts("tenant", misses.judged), run.counts("tenant", misses.missed)
        if len(totals) < 2:
            return []
        worst = sorted(suffering, key=lambda name: -suffering[name] / totals[name])
        lines = [
            f"The tenant `{name}` suffers: {suffering[name]:,} of its {totals[name]:,} "
            "requests missed."
            for name in worst[:_MAX_TENANTS]
            if suffering[name] >= _FAILING_SHARE * totals[name]
        ]
        missed_s = run["arrived_s"][misses.missed]
        then = (run["arrived_s"] >= missed_s.min()) & (run["arrived_s"] <= missed_s.max())
        tokens = self._case.phases.uncached_tokens + np.nan_to_num(run["output_tokens"])
        shares = {
            name: tokens[then & run.has("tenant", name)].sum() / tokens[then].sum()
            for name, _ in run.counts("tenant", then).most_common(_MAX_SENDERS)
        }
        heaviest = max(shares, key=shares.__getitem__, default=None)
        if heaviest and shares[heaviest] > 0.5 and findings[0].cause not in _WHATEVER_THE_LOAD:
            lines.append(
                f"The load came mostly from the tenant `{heaviest}`, with {shares[heaviest]:.0%} "
                "of the tokens to compute in that time."
            )
        return lines

    def _basis(self, replays: Replays | None) -> str:
        if self._misses.is_healthy:
            return f"A run is healthy when at least {1 - HEALTHY_MISS_SHARE:.0%} of it is good."
        if replays is None:
            return f"This verdict rests on evidence alone, because {self._why_no_replay}."
        what = "the run" if replays.sample.is_whole_run else "a stretch of the run"
        matched = f" The servers' times were multiplied by {replays.slowdown:.2f} to match."
        return (
            f"Causes were tested by removing them from a simulated replay of {what}. Unchanged, "
            f"it has {replays.good_pct(()):.1f}% of {len(replays.recorded.good):,} requests good, "
            f"where the records have {100 * replays.recorded.good.mean():.1f}%."
            f"{matched * (replays.slowdown != 1)}"
        )


def _proven(suspect: Suspect, case: Case) -> Mask:
    return case.no_requests if suspect.proven is None else suspect.proven


def _replayed(replays: Replays) -> Replayed:
    base = replays.result(()).good.sum()
    trials = [
        Trial(list(each), replays.good_pct(each), int(replays.result(each).good.sum() - base))
        for each in replays.tried
    ]
    return Replayed(
        len(replays.recorded.good),
        float(100 * replays.recorded.good.mean()),
        replays.good_pct(()),
        replays.slowdown,
        sorted(trials, key=lambda each: (-each.misses_saved, len(each.changes))),
    )
