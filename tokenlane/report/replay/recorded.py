"""Makes the scenario that a run's records describe."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np

from backends.simulated.profile import Profile
from policies.api.backend import Role
from proxy.config.reader import ConfigError
from proxy.config.recorded import recorded_config
from proxy.config.setup import Source
from tokenlane.report.columns import Columns
from tokenlane.report.phases import Phases
from tokenlane.report.replay.scenario import PREFILL_COSTS, ReplayServer, Scenario

_UNLEARNT_RATIO = 1.25
# A prefill that took less than this share of what its profile says disproves the profile.
_DISPROVING_SHARE = 0.5


class ReplayOptions(NamedTuple):
    """The command line's options for replays."""

    is_wanted: bool = True
    config: Path | None = None
    profile: Profile | None = None
    """A profile for every backend, in place of the recorded ones."""
    flags: Sequence[str] = ()
    """The flags that a step's command must repeat to get the same replay."""


class Recorded(NamedTuple):
    scenario: Scenario
    doubt: str
    """Why the scenario is partly a guess, or empty. No verdict may rest on a guess."""


def recorded_scenario(
    run: Columns,
    phases: Phases,
    options: ReplayOptions,
    slowdowns: Mapping[str, float],
    error_shares: Mapping[str, float],
) -> Recorded:
    """The recorded scenario, with the slowdowns and error shares measured of some backends."""
    setup, doubts = run.headers[-1].setup, []
    if run.only_model:
        doubts.append("one model's requests are only a part of the load")
    if run.fleet.is_guess and options.profile is None:
        doubts.append(
            "the records hold no profile of the backends (`tokenlane calibrate` measures one for "
            "`--profile`)"
        )
    config, left_out = recorded_config(setup)
    if options.config:
        config = Source(options.config).read_tree()
    elif left_out:
        names = ", ".join(f"`{name}`" for name in left_out)
        doubts.append(f"the records do not hold the policy {names} (give it with `--config`)")
    servers = _servers(run, options.profile)
    if not (options.profile or run.fleet.is_guess):
        servers = tuple(_without_waits(server, run, phases) for server in servers)
    scenario = Scenario(config, servers, options.config, setup.get("tokens_per_event", 1))
    try:
        scenario.setup()
    except ConfigError as error:
        doubts.append(f"the config cannot be replayed ({error})")
        scenario = scenario._replace(config={})

    def as_measured(server: ReplayServer) -> ReplayServer:
        # The proxy forgets that a backend is slow once it has stopped using it.
        best_ms = scenario.best_peer(server).decode_ms
        unlearnt = slowdowns.get(server.name, 0) * best_ms / server.decode_ms
        server = server.slowed(unlearnt) if unlearnt > _UNLEARNT_RATIO else server
        return server._replace(error_share=error_shares.get(server.name, 0.0))

    return Recorded(scenario.with_each(as_measured), ", and ".join(doubts))


def _servers(run: Columns, given: Profile | None) -> tuple[ReplayServer, ...]:
    servers = [
        ReplayServer(name, given or profile, cast(Role, role), labels, tuple(models))
        for name, role, labels, models, profile, *_ in run.fleet.backends
    ]
    return tuple(servers or [ReplayServer("server", given or Profile())])


def _without_waits(server: ReplayServer, run: Columns, phases: Phases) -> ReplayServer:
    """Corrects a profile that took the wait for an always full engine as a cost of prefill.

    No prompt is quicker than it would be on an idle backend, so the quickest ones correct that.
    """
    own = run.has("backend", server.name) & (run["cached_tokens"] >= 0) & (run["ttft_ms"] > 0)
    if (own := own & ~phases.split).sum() < 2:
        return server
    idle_ms = server.idle_prefill_ms(phases.uncached_tokens[own], run["prompt_tokens"][own])
    shares = (run["ttft_ms"] - phases.proxy_queue)[own] / idle_ms
    share = float(np.partition(shares, 1)[1])  # the very quickest could be a fluke
    return server.slowed(share, PREFILL_COSTS) if 0 < share < _DISPROVING_SHARE else server
