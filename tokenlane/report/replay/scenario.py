"""A fleet and its config, and the `KEY=VALUE` changes that a replay can make to them."""

import copy
import math
from collections.abc import Callable, Iterable, Sequence
from itertools import cycle, islice
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from backends.simulated.profile import Profile
from policies.api.backend import Role
from proxy.config.reader import ConfigError, convert, parse_yaml
from proxy.config.setup import Setup, Source
from tokenlane.lab.jobs import LabError
from tokenlane.lab.search import MAX_BACKENDS
from tokenlane.lab.simulation import SimulatedFleet
from tokenlane.report.columns import Floats

PREFILL_COSTS = (
    "request_ms",
    "prefill_token_us",
    "attention_pair_ns",
    "mixed_context_token_ns",
    "curve_ms",
)
DECODE_COSTS = "step_ms", "answer_us", "context_token_ns", "batch_ms", "curve_ms"

# The sizes at which two profiles are compared.
_TYPICAL_BATCH, _TYPICAL_TOKENS = 8, 2048


class ReplayServer(NamedTuple):
    """A recorded backend, as the simulator runs it."""

    name: str
    profile: Profile
    role: Role = "both"
    labels: dict[str, str] = {}
    models: tuple[str, ...] = ()
    error_share: float = 0.0

    @property
    def decode_ms(self) -> float:
        """The time of a typical decode step."""
        return 1000 * self.profile.decode_s(_TYPICAL_BATCH, _TYPICAL_BATCH * _TYPICAL_TOKENS)

    @property
    def prefill_ms(self) -> float:
        """The time to compute a typical prompt."""
        return 1000 * self.profile.costs.prefill_s(_TYPICAL_TOKENS, _TYPICAL_TOKENS)

    def renewed(self, profile: Profile) -> "ReplayServer":
        return self._replace(profile=profile, error_share=0.0)

    def idle_prefill_ms(self, computed_tokens: Floats, prompt_tokens: Floats) -> Floats:
        """The time to the first token with nothing else to do, however small the token budget."""
        costs = self.profile.costs
        pairs = computed_tokens * (prompt_tokens - computed_tokens / 2).clip(0)
        work_s: Floats = computed_tokens * costs.token_s + pairs * costs.attention_pair_s
        return 1000 * (costs.request_s + costs.step_s + work_s)

    def slowed(
        self, factor: float, costs: Sequence[str] = PREFILL_COSTS + DECODE_COSTS
    ) -> "ReplayServer":
        profile = self.profile
        for key in dict.fromkeys(costs):
            profile = profile.scaled(key, factor)
        return self._replace(profile=profile)


class Scenario(NamedTuple):
    """The config and the fleet that a replay runs on."""

    config: dict[str, Any]
    servers: tuple[ReplayServer, ...]
    config_path: Path | None = None
    """The file that the config's relative paths are resolved against."""
    tokens_per_event: int = 1

    @property
    def typical(self) -> ReplayServer:
        return sorted(self.servers, key=_cost_ms)[(len(self.servers) - 1) // 2]

    @property
    def fastest(self) -> ReplayServer:
        return min(self.servers, key=_cost_ms)

    @property
    def num_prefill(self) -> int:
        return sum(server.role == "prefill" for server in self.servers)

    def best_peer(self, server: ReplayServer) -> ReplayServer:
        """The fastest server with the same models, which may be the server itself."""
        return min((each for each in self.servers if each.models == server.models), key=_cost_ms)

    def setup(self) -> Setup:
        # The simulator never connects to these addresses.
        backends = [
            {"url": f"http://server-{n}.invalid", "role": server.role, "labels": server.labels}
            | {"models": server.models or None}
            for n, server in enumerate(self.servers)
        ]
        return Source(self.config_path).load_tree(self.config | {"backends": backends})

    def fleet(self) -> SimulatedFleet:
        profiles = [server.profile for server in self.servers]
        error_shares = [server.error_share for server in self.servers]
        return SimulatedFleet(
            len(profiles), profiles, self.tokens_per_event, error_shares=error_shares
        )

    def with_each(self, change: Callable[[ReplayServer], ReplayServer]) -> "Scenario":
        return self._replace(servers=tuple(map(change, self.servers)))

    def changed(self, changes: Iterable[str]) -> "Scenario":
        scenario = self
        for change in changes:
            try:
                scenario = _changed(scenario, change)
                scenario.setup()
            except (ConfigError, ValueError) as error:
                raise LabError(f"--try {change}: {error}") from None
        return scenario


def _cost_ms(server: ReplayServer) -> float:
    return server.decode_ms + server.prefill_ms


def _changed(scenario: Scenario, change: str) -> Scenario:
    key, _, value = change.partition("=")
    servers = scenario.servers
    if not (key and value):
        raise ValueError("a change is KEY=VALUE, such as backends=8")
    if key == "backends":
        return _resized(scenario, _count(value, 1, MAX_BACKENDS))
    if key == "prefill_backends":
        return scenario._replace(servers=_pooled(servers, _count(value, 0, len(servers) - 1)))
    if key == "replace":
        if value not in (names := [server.name for server in servers]):
            raise ValueError(f"the backends are {', '.join(names)}")
        profile = scenario.best_peer(servers[names.index(value)]).profile
        return scenario.with_each(lambda s: s.renewed(profile) if s.name == value else s)
    if key in Profile.__struct_fields__:
        return scenario.with_each(lambda s: s._replace(profile=_profile(s.profile, key, value)))
    config, setting = copy.deepcopy(scenario.config), parse_yaml(f"v: {value}".encode())["v"]
    if key == "routing" and isinstance(setting, str):  # the old policy's options go with it
        setting = {"policy": setting}
    _set(config, key.split("."), setting)
    return scenario._replace(config=config)


def _count(value: str, least: int, most: int) -> int:
    if not (value.isdecimal() and least <= int(value) <= most):
        raise ValueError(f"it must be a whole number from {least} to {most}")
    return int(value)


def _resized(scenario: Scenario, count: int) -> Scenario:
    """Resizes the fleet.

    New servers copy the best old ones, and pools and models keep their shares.
    """
    old = scenario.servers
    healthy = [server.renewed(scenario.best_peer(server).profile) for server in old]
    new = [server._replace(name="") for server in islice(cycle(healthy), count)]
    servers = (*old[:count], *new[len(old) :])
    if scenario.num_prefill:
        num_prefill = round(count * scenario.num_prefill / len(old))
        servers = _pooled(servers, min(max(1, num_prefill), count - 1))
    return scenario._replace(servers=servers)


def _pooled(servers: Sequence[ReplayServer], num_prefill: int) -> tuple[ReplayServer, ...]:
    other: Role = "decode" if num_prefill else "both"
    in_order = sorted(servers, key=lambda server: server.role != "prefill")
    return tuple(
        server._replace(role="prefill" if n < num_prefill else other)
        for n, server in enumerate(in_order)
    )


def _profile(profile: Profile, key: str, value: str) -> Profile:
    fields, old = msgspec.structs.asdict(profile), getattr(profile, key)
    if key == "curve_ms":
        if not value.endswith("x") or not 0 <= float(value[:-1]) < math.inf:
            raise ValueError("it must be a factor such as 2x")
        return profile.scaled(key, float(value[:-1]))
    try:
        number = float(value[:-1]) * old if value.endswith("x") else float(value)
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise ValueError("it must be a number, or a factor such as 2x")
    return convert(fields | {key: round(number) if isinstance(old, int) else number}, Profile)


def _set(tree: Any, path: list[str], value: object) -> None:
    """Sets a config key. A list's item is addressed by its name or policy; `off` removes it."""
    step, *rest = path
    if isinstance(tree, list):
        names = [each.get("name") or each.get("policy") for each in tree if isinstance(each, dict)]
        # A name may itself hold dots, as a plugin's does.
        cuts = [n for n in range(1, len(path) + 1) if ".".join(path[:n]) in names]
        if not cuts:
            raise ValueError(f"{step} is not among {', '.join(map(str, names)) or 'its items'}")
        index, rest = names.index(".".join(path[: cuts[-1]])), path[cuts[-1] :]
        if rest:
            _set(tree[index], rest, value)
        else:
            tree[index : index + 1] = [] if value in ("off", False) else [value]
    elif not isinstance(tree, dict):
        raise ValueError(f"{step} is inside a setting that has no keys")
    elif rest:
        _set(tree.setdefault(step, {}), rest, value)
    else:
        tree[step] = value
