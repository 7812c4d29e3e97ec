"""Reconstructs the fleet that served a run from its records."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import cycle
from statistics import fmean, median_low
from typing import Any, NamedTuple

import msgspec

from backends.simulated.profile import Profile
from policies.api.backend import Role
from tokenlane.lab.jobs import LabError
from tokenlane.lab.request_time import Served, request_ms
from tracing.records import BackendRecord, Brief, Header

DEFAULT_HARDWARE = "an H100 with an 8B model"

_MAX_SERVED_KEPT = 2000
_MIN_BLOCK_TOKENS = 16
# Finer blocks than this would only slow the simulation down.
_BLOCKS_PER_PROMPT = 64


class RecordedBackend(NamedTuple):
    name: str
    role: str
    labels: dict[str, str]
    models: list[str]
    profile: Profile
    known: frozenset[str]
    """The profile's keys that were learnt. The others have their defaults."""


class RecordedFleet(NamedTuple):
    backends: list[RecordedBackend]
    """The backends. It is empty if the records name none, as with `bench` on a bare server."""
    was_simulated: bool = False

    @property
    def profiles(self) -> list[Profile]:
        return [each.profile for each in self.backends]

    @property
    def is_guess(self) -> bool:
        return not self.backends or not all("step_ms" in each.known for each in self.backends)

    @property
    def origin(self) -> str:
        """Where the profiles came from, as a phrase for the user."""
        if self.is_guess:
            return (
                f"a guess, {DEFAULT_HARDWARE}, as the records hold no learnt profile;"
                " `tokenlane calibrate` measures one for --profile"
            )
        if self.was_simulated:
            return "the profiles of the simulation that wrote the records"
        caveats = {
            "cache_tokens": "the size of the cache is a guess",
            "max_running": "no limit on running requests was seen",
        }
        unknown = [
            caveat
            for key, caveat in caveats.items()
            if not all(key in each.known for each in self.backends)
        ]
        return "; ".join(
            ["the profiles that the proxy learnt while it served the records", *unknown]
        )

    @property
    def config_section(self) -> list[dict[str, Any]]:
        """The fleet as a config's `backends`. A simulation never connects to their URLs."""
        return [
            {"url": f"http://backend-{number}", "role": each.role, "labels": each.labels}
            | ({"models": each.models} if each.models else {})
            for number, each in enumerate(self.backends)
        ]


def fleet_of(headers: Sequence[Header], records: Iterable[Brief]) -> RecordedFleet:
    """Finds the fleet. If backends came and went, it is the set that served the most requests.

    `headers` is read after `records`, so it may be a list that their reader is still filling.
    """
    snapshots: list[tuple[int, list[BackendRecord]]] = []
    roles: dict[str, str] = {}
    served: dict[str, list[Served]] = {}
    prompts_tokens, cached_tokens, num_since = [], set(), 0
    for record in records:
        num_since += 1
        if record.fleet:
            snapshots.append((num_since, record.fleet))
            num_since = 0
        prompts_tokens.append(record.prompt_tokens or 0)
        cached_tokens.add(record.cached_tokens or 0)
        for leg in (leg for attempt in record.attempts for leg in attempt.legs):
            if roles.setdefault(leg.backend, "both") == "both" and leg.stage != "whole":
                roles[leg.backend] = leg.stage
            if len(requests := served.setdefault(leg.backend, [])) < _MAX_SERVED_KEPT:
                requests.append(Served.of(record, leg))
    if headers and "profiles" in (setup := headers[-1].setup):
        return RecordedFleet(_simulated_backends(setup, roles), was_simulated=True)
    if not snapshots:
        named = [BackendRecord(name, role) for name, role in sorted(roles.items())]
        return RecordedFleet([_backend(each) for each in named])
    median_tokens = median_low(prompts_tokens)
    backends = [
        _backend(_with_block_size(each, cached_tokens, median_tokens))
        for each in _main_backends(snapshots)
    ]
    return RecordedFleet([_with_request_time(each, served.get(each.name, [])) for each in backends])


class _SimulatedFleet(msgspec.Struct):
    """The keys of a header's `setup` in which `simulate` describes its fleet."""

    profiles: list[dict[str, Any]]
    num_backends: int = 1
    roles: list[Role] = []
    labels: list[dict[str, str]] = []


def _simulated_backends(setup: dict[str, Any], roles: dict[str, str]) -> list[RecordedBackend]:
    try:
        fleet = msgspec.convert(setup, _SimulatedFleet)
    except msgspec.ValidationError as error:
        raise LabError(f"the fleet in the records' header is damaged: {error}") from None
    names = [f"backend-{number}" for number in range(fleet.num_backends)]
    roles = roles | dict(zip(names, fleet.roles, strict=False))
    dealt = zip(names, cycle(fleet.profiles), cycle(fleet.labels or [{}]))
    return [
        _backend(BackendRecord(name, roles.get(name, "both"), labels, [], profile))
        for name, profile, labels in dealt
    ]


def _main_backends(snapshots: list[tuple[int, list[BackendRecord]]]) -> list[BackendRecord]:
    """The set that served most. A snapshot counts for the requests since the one before it."""
    num_served: Counter[tuple[str, ...]] = Counter()
    history: dict[str, list[tuple[int, BackendRecord]]] = {}
    for weight, backends in snapshots:
        num_served[tuple(each.name for each in backends)] += weight
        for each in backends:
            history.setdefault(each.name, []).append((weight, each))
    [(names, _)] = num_served.most_common(1)
    return [_mean_backend(history[name]) for name in names]


def _mean_backend(history: list[tuple[int, BackendRecord]]) -> BackendRecord:
    """Averages a backend's learnt costs, and keeps its latest sizes.

    A step's time is linear in the costs, so their means give the mean step.
    """
    profile = {key: value for _, each in history for key, value in each.profile.items()}
    learnt = [(weight, each) for weight, each in history if "step_ms" in each.profile]
    weights, curve = [weight for weight, _ in learnt], learnt[-1][1].curve_ms if learnt else []
    for key in profile:
        if learnt and key.endswith(("_ms", "_us", "_ns")):
            profile[key] = fmean([each.profile.get(key, 0) for _, each in learnt], weights)
    curves = [dict(each.curve_ms) for _, each in learnt]
    curve = [(knot, fmean([each.get(knot, 0) for each in curves], weights)) for knot, _ in curve]
    return msgspec.structs.replace(history[-1][1], profile=profile, curve_ms=curve)


def _with_request_time(backend: RecordedBackend, served: list[Served]) -> RecordedBackend:
    if "step_ms" not in backend.known or (found_ms := request_ms(backend.profile, served)) is None:
        return backend
    return backend._replace(profile=msgspec.structs.replace(backend.profile, request_ms=found_ms))


def _with_block_size(
    backend: BackendRecord, cached_tokens: set[int], median_prompt_tokens: int
) -> BackendRecord:
    """Sets the block size to simulate. If none was reported, it is what divides every count."""
    inferred = math.gcd(*cached_tokens) if len(cached_tokens) > 3 else 0
    coarse = min(median_prompt_tokens // _BLOCKS_PER_PROMPT, Profile().block_tokens)
    size = max(backend.profile.get("block_tokens", inferred), coarse, _MIN_BLOCK_TOKENS)
    return msgspec.structs.replace(backend, profile=backend.profile | {"block_tokens": size})


def _backend(recorded: BackendRecord) -> RecordedBackend:
    """Builds a backend from its record, and ignores profile keys that a later release added."""
    known = {k: v for k, v in recorded.profile.items() if k in Profile.__struct_fields__}
    try:
        profile = msgspec.convert({"curve_ms": recorded.curve_ms} | known, Profile, strict=False)
    except msgspec.ValidationError as error:
        raise LabError(f"the recorded profile of {recorded.name} is unusable: {error}") from None
    return RecordedBackend(
        recorded.name, recorded.role, recorded.labels, recorded.models, profile, frozenset(known)
    )
