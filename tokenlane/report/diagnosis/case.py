"""The facts about a run's misses, which are computed once and shared by all suspects."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from policies.scheduler.waits import WAIT_FOR_ROOM
from tokenlane.report.cache_use import Repeats, find_repeats
from tokenlane.report.columns import Columns, Floats, Mask
from tokenlane.report.diagnosis.misses import Misses
from tokenlane.report.diagnosis.peers import PeerComparison, step_times_ms
from tokenlane.report.load import RecordedLoad
from tokenlane.report.phases import Phases, split_into_phases
from tokenlane.report.pools import Pools, find_pools
from tokenlane.report.replay.recorded import Recorded, ReplayOptions, recorded_scenario
from tokenlane.report.replay.scenario import Scenario
from tokenlane.report.sessions import SessionFindings, find_sessions

_SATURATED_PREFILL_SHARE = 0.75
# A figure this close to its target leaves no room for any load.
NEAR_TARGET = 0.9


@dataclass
class Case:
    run: Columns
    phases: Phases
    load: RecordedLoad
    misses: Misses
    repeats: Repeats
    pools: Pools | None
    sessions: SessionFindings | None
    peers: PeerComparison
    recorded: Recorded

    @classmethod
    def of(cls, run: Columns, steady: Mask, options: ReplayOptions) -> "Case":
        phases = split_into_phases(run)
        load, misses = RecordedLoad(run, phases), Misses(run, phases, steady)
        repeats, peers = find_repeats(run, phases), PeerComparison.of(run, phases, load)
        pools = find_pools(run, phases, load, steady)
        sessions = find_sessions(run, phases, repeats, misses.judged, options.profile)
        slowdowns = {name: each.ratio for name, each in peers.slow.items()}
        error_shares = {name: each.share for name, each in peers.failing.items()}
        recorded = recorded_scenario(run, phases, options, slowdowns, error_shares)
        return cls(run, phases, load, misses, repeats, pools, sessions, peers, recorded)

    @property
    def scenario(self) -> Scenario | None:
        """The recorded scenario, or None if it is in doubt."""
        return None if self.recorded.doubt else self.recorded.scenario

    @property
    def setup(self) -> dict[str, Any]:
        return self.run.headers[-1].setup

    @property
    def no_requests(self) -> Mask:
        return np.zeros(len(self.run), dtype=bool)

    @property
    def evicted_pct(self) -> float:
        return self.repeats.use.evicted_pct if self.repeats.use else 0.0

    @property
    def elsewhere_pct(self) -> float:
        return self.repeats.use.elsewhere_pct if self.repeats.use else 0.0

    def grep(self, text: str) -> list[str]:
        """A command that prints the first few records with that text."""
        paths = self.run.files
        program = "zgrep" if any(path.suffix.lower() == ".gz" for path in paths) else "grep"
        return [program, "-m", "3", "-F", text, *map(str, paths)]

    @cached_property
    def steps_ms(self) -> Floats:
        return step_times_ms(self.run, self.phases)

    @cached_property
    def prefill_share(self) -> float:
        """The share of the backends' time in steady state that went on prefill."""
        from_s = self.run["arrived_s"][self.misses.judged].min()
        return self.load.prefill_share(list(self.run.backends.values()), from_s)

    @property
    def prefill_in_words(self) -> str:
        return f"The backends spent {self.prefill_share:.0%} of their time on prefill."

    @property
    def is_saturated(self) -> bool:
        return self.prefill_share >= _SATURATED_PREFILL_SHARE

    @cached_property
    def held_for_room(self) -> Mask:
        """The misses that waited in the proxy because every engine was full."""
        return self.misses.mostly_in("proxy_queue") & self.run.has("held_by", WAIT_FOR_ROOM.held_by)

    @cached_property
    def room_wait_s(self) -> tuple[Floats, Floats]:
        """When each request waited for room: in its engine, and in the proxy if held for that."""
        from_s = self.run.moment_s(self.phases.proxy_queue)
        to_s = from_s + self.phases.engine_queue / 1000
        return np.where(self.held_for_room, self.run["arrived_s"], from_s), to_s

    @cached_property
    def waited_for_room(self) -> Mask:
        """The misses that waited for an engine that was mostly not prefilling, so lacked room."""
        prefill_share = self.load.prefilling.mean(self.load.prefillers, *self.room_wait_s)
        return (self.misses.mostly_in("engine_queue") | self.held_for_room) & (prefill_share < 0.5)

    @cached_property
    def had_slow_steps(self) -> Mask:
        is_slow = self.steps_ms > NEAR_TARGET * self.run["tpot_target_ms"]
        prefill_share = self.load.during_decode(self.load.prefilling)
        return self.misses.slow_tokens & is_slow & (prefill_share < 0.5)

    @cached_property
    def stalled(self) -> Mask:
        return self.misses.slow_tokens & ~self.had_slow_steps

    @cached_property
    def behind_prompts(self) -> Mask:
        """The misses that waited behind other prompts, in the engine or held by `slo`."""
        held = self.misses.mostly_in("proxy_queue") & self.run.has("held_by", "slo")
        queued = self.misses.mostly_in("engine_queue") | self.held_for_room
        return held | (queued & ~self.waited_for_room)

    @cached_property
    def idle_prefill_ms(self) -> Floats:
        """Each prefill's time on the best backend when idle, if nothing had ever left its cache."""
        repeats, uncached = self.repeats, self.phases.uncached_tokens
        usual_share = (self.evicted_pct + self.elsewhere_pct) / 100
        repeated = np.where(
            repeats.known, repeats.evicted + repeats.elsewhere, uncached * usual_share
        )
        tokens = (uncached - repeated).clip(1)
        if self.scenario is None:
            # A measured prefill may have shared its steps with others, which the quickest did not.
            rates = (self.phases.prefill / uncached)[self.phases.served & (uncached > 1)]
            own_ms: Floats = self.phases.prefill * tokens / uncached
            return own_ms.clip(max=tokens * (np.median(rates) if len(rates) else np.inf))
        return self.scenario.fastest.idle_prefill_ms(
            tokens, np.nan_to_num(self.run["prompt_tokens"])
        )

    @cached_property
    def idle_step_ms(self) -> float:
        """The time of a decode step on the best backend when it is idle."""
        known = self.steps_ms[self.phases.served & (self.steps_ms > 0)]
        measured_ms = float(np.percentile(known, 1)) if len(known) else 0.0
        if self.scenario is None:
            return measured_ms
        return min(measured_ms, 1000 * self.scenario.fastest.profile.decode_s(1, 0))
