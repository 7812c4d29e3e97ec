"""One replay with changes that the user chose, as `report --try` gives it."""

from typing import Any

from msgspec import Struct

from tokenlane.report.columns import Columns, Mask
from tokenlane.report.diagnosis.case import Case
from tokenlane.report.diagnosis.diagnose import Diagnosis
from tokenlane.report.replay.recorded import ReplayOptions
from tokenlane.report.replay.replays import Changes

ByClass = dict[str, dict[str, Any]]
"""The fields of a `Summary`, for all classes and for each."""


class Tried(Struct):
    changes: Changes
    doubt: str | None
    """The reason why the replays may say little about the real fleet, if there is one."""
    recorded: ByClass
    replayed: ByClass
    changed: ByClass


def try_changes(run: Columns, steady: Mask, options: ReplayOptions, changes: Changes) -> Tried:
    """Replays the changes on the same sample as the verdict's replays."""
    case = Case.of(run, steady, options)
    case.recorded.scenario.changed(changes)  # so that a mistake is reported at once
    replays = Diagnosis(case, options).replays()
    results = replays.recorded, replays.result(()), replays.result(changes)
    return Tried(
        changes,
        case.recorded.doubt or replays.doubt or None,
        *({name: each._asdict() for name, each in result.classes.items()} for result in results),
    )
